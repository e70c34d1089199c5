// Walks a group's graph for one kind of call, working out lists, numbers and branches, and handing
// every tensor operator to the rules.
#pragma once

#include <variant>

#include "fusion/operands.h"
#include "torch_glow/aten/lowering.h"
#include "torch_glow/runtime/settings.h"

namespace glow::fusion {

// An output that is arithmetic on sizes and numbers, which eager has on the CPU.
struct SizeOutput {
  size_t index = 0;
  IValue number;  // None unless it is one number, and known without a run.
};

struct Translation {
  // Its inputs are the frozen tensors and then the call's. After the group's outputs, its results
  // go on with one Bool for each guard that depends on data.
  aten::Lowered lowered;
  std::vector<Symbol> kinds;  // Of the nodes that were walked.
  int64_t tensor_operators = 0;
  std::vector<SizeOutput> sizes;  // Only beside CUDA tensors.
};

struct Refusal {
  const jit::Node* node = nullptr;  // The top-level node at fault, if it is one.
  std::string reason;
};

// Throws GuardFailed if shapes and arguments alone show that a guard fails.
std::variant<Translation, Refusal> translate(const std::shared_ptr<jit::Graph>& graph,
                                             const Sources& sources, const Operands& frozen,
                                             const Operands& operands, const Settings& settings);

}  // namespace glow::fusion
