#pragma once

#include <torch/csrc/jit/runtime/interpreter.h>

#include "fusion/body.h"
#include "fusion/script/pass.h"
#include "fusion/script/write_notices.h"
#include "torch_glow/runtime/stack.h"

namespace glow::fusion {

// A graph that TorchScript's interpreter runs without optimizing it, with any groups that it holds.
class Interpreted final : public Fallback {
 public:
  Interpreted(const std::shared_ptr<jit::Graph>& graph, std::vector<Leftover> leftovers)
      : leftovers_(std::move(leftovers)) {
    // PyTorch follows a chain of nodes by recursion.
    constexpr int64_t kStackBytesPerNode = 1024;
    int64_t bytes = kCompilerStackBytes;
    for_each_node(graph->block(), [&](const jit::Node*) { bytes += kStackBytesPerNode; });
    with_stack(bytes, [&] { code_ = jit::Code(with_write_notices(graph), "torch_glow"); });
  }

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
