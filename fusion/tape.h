// What one call of a group handed to the rules: a straight list of ATen calls, with its branches
// taken and its sizes worked out. It is the same for every front end.
#pragma once

#include "fusion/packed.h"
#include "torch_glow/aten/lowering.h"

namespace glow::fusion {

struct Tape {
  struct Input {
    IValue value;
    Binding binding = Binding::Activation;
    bool is_number = false;
  };
  struct Call {
    std::string op, overload;
    std::vector<aten::Argument> arguments, results;
    Origin origin = kNoOrigin;
  };

  std::unordered_map<int32_t, Input> tensors;  // By their handles' ids.
  std::unordered_map<aten::Record, Input> objects;
  std::vector<Call> calls;
  std::vector<aten::Tensor> results;
};

}  // namespace glow::fusion
