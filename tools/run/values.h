// TorchScript's nested values: tuples, lists and dicts around tensors and plain values.
#pragma once

#include <ATen/core/ivalue.h>

#include <string>
#include <utility>
#include <vector>

#include "fusion/inspect/compare.h"
#include "tools/run/findings.h"

namespace glow::run {

using c10::IValue;
using NamedValues = std::vector<std::pair<std::string, IValue>>;

// Of a tuple or a list.
c10::ArrayRef<IValue> items_of(const IValue& sequence);

// Appends all that is not a container, named by the way to it, as in result[0]['logits'].
void add_leaves(const std::string& name, const IValue& value, NamedValues& leaves);

std::vector<Leaf> describe(const NamedValues& leaves);

std::vector<Difference> compare(const NamedValues& ours, const NamedValues& theirs,
                                const fusion::Tolerance& tolerance);

// A pickle gives lists and dicts no element type. This copies them with the one that `type` has,
// and makes a float of an int, as a call from Python does. What does not fit stays as it is.
IValue conformed(const IValue& value, const c10::TypePtr& type);

// The bytes of a file that torch.load reads with weights_only=True, which torch::pickle_save's
// lists and dicts would prevent.
std::string saved_bytes(const IValue& value);

}  // namespace glow::run
