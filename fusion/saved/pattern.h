// What a call must look like for a captured graph to stand for the model.
#pragma once

#include <c10/util/SmallVector.h>

#include <span>

#include "fusion/saved/record.h"

namespace glow::fusion {

using CallValues = c10::SmallVector<c10::IValue, 8>;

// It is made from a record with these fields:
//   arguments  An example of each. Tensors stand for their dtype, rank and device, and any other
//              leaf for itself.
//   operands   Which of those leaves, counted depth first, are the graph's inputs. An integer among
//              them stands for any.
//   distinct   Whether tensors that are different objects in the example must be so in a call.
//   layouts    If the model read strides: each operand's sizes, strides and offset, in one list.
class Pattern {
 public:
  explicit Pattern(const Record& record);

  // Appends the graph's inputs if the call fits. Otherwise it gives the cause, if `names` has the
  // parameters' names.
  bool match(std::span<const c10::IValue> arguments, CallValues& operands,
             const std::vector<std::string>* names = nullptr, std::string* cause = nullptr) const;

  std::vector<c10::Device> devices() const;

 private:
  using Leaves = c10::SmallVector<const c10::IValue*, 16>;

  bool fits(const c10::IValue& example, const c10::IValue& given, Leaves& leaves) const;
  const char* relation_fault(const Leaves& leaves) const;

  std::vector<c10::IValue> arguments_;
  std::vector<c10::IValue> leaves_;
  std::vector<int64_t> operands_;
  bool distinct_;
  std::vector<std::vector<int64_t>> layouts_;
};

// Such as "a float32 tensor of shape [2, 3] on cpu".
std::string describe_argument(const c10::IValue& value);

}  // namespace glow::fusion
