#pragma once

#include <torch/csrc/jit/runtime/interpreter.h>

#include "fusion/pass.h"

namespace glow::fusion {

// A graph that TorchScript's interpreter runs exactly as it is, with any groups that it holds.
class Interpreted {
 public:
  Interpreted(const std::shared_ptr<jit::Graph>& graph, std::vector<Leftover> leftovers)
      : code_(graph, "torch_glow"), leftovers_(std::move(leftovers)) {}

  // Replaces the inputs on top of the stack with the outputs.
  void run(jit::Stack& stack) const {
    if (Report::active) Report::active->add(leftovers_);
    jit::InterpreterState(code_).run(stack);
  }

 private:
  jit::Code code_;
  std::vector<Leftover> leftovers_;
};

}  // namespace glow::fusion
