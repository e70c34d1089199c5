// A method's arguments, from a file or at random. What the method would not take throws
// std::invalid_argument.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include "tools/run/input_spec.h"
#include "tools/run/values.h"

namespace glow::run {

// A value for each of the method's parameters, in order.
using Arguments = NamedValues;

// A tuple or a list holds positional arguments and a dict keyword arguments, unless only the whole
// fits the method's first parameter.
Arguments arguments_from(const torch::jit::Method& method, const IValue& saved);

Arguments random_arguments(const torch::jit::Method& method, const std::vector<InputSpec>& specs,
                           c10::Device device);

// Copies for one caller, since a method may write to its arguments.
torch::jit::Stack copies_of(const Arguments& arguments);

}  // namespace glow::run
