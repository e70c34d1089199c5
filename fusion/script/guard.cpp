#include "fusion/script/guard.h"

#include <torch/csrc/jit/runtime/custom_operator.h>

#include "fusion/translation.h"

namespace glow::fusion {
namespace {

void check_guard(jit::Stack& stack) {
  const at::Tensor expected = jit::pop(stack).toTensor();
  const at::Tensor actual = jit::pop(stack).toTensor();
  if (!actual.equal(expected)) throw GuardFailed();
}

const jit::RegisterOperators guard_operators({
    jit::Operator("glow::guard(Tensor actual, Tensor expected) -> ()", check_guard,
                  c10::AliasAnalysisKind::FROM_SCHEMA),
    jit::Operator("glow::traced_guard(Tensor actual, Tensor expected) -> ()", check_guard,
                  c10::AliasAnalysisKind::CONSERVATIVE),
});

}  // namespace

void settle_guards(jit::Graph& graph) {
  const Symbol traced = Symbol::fromQualString("glow::traced_guard");
  std::vector<jit::Node*> guards;
  for_each_node(graph.block(), [&](jit::Node* node) {
    if (node->kind() == traced) guards.push_back(node);
  });
  for (jit::Node* guard : guards) {
    graph.create(kGuard, guard->inputs(), 0)->insertBefore(guard);
    guard->destroy();
  }
}

}  // namespace glow::fusion
