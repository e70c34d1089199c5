#pragma once

#include <torch/csrc/jit/runtime/interpreter.h>

#include "fusion/body.h"
#include "fusion/script/pass.h"

namespace glow::fusion {

// A graph that TorchScript's interpreter runs exactly as it is, with any groups that it holds.
class Interpreted final : public Fallback {
 public:
  Interpreted(const std::shared_ptr<jit::Graph>& graph, std::vector<Leftover> leftovers)
      : code_(graph, "torch_glow"), leftovers_(std::move(leftovers)) {}

  // Replaces the inputs on top of the stack with the outputs.
  void run(jit::Stack& stack) const {
    if (Report::active) Report::active->add(leftovers_);
    jit::InterpreterState(code_).run(stack);
  }

  void run(Inputs inputs, Outputs& outputs) const override {
    jit::Stack stack;
    for (const IValue* input : inputs) stack.push_back(*input);
    run(stack);
    for (IValue& output : stack) outputs.push_back(std::move(output).toTensor());
  }

 private:
  jit::Code code_;
  std::vector<Leftover> leftovers_;
};

}  // namespace glow::fusion
