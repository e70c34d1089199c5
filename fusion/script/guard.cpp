#include "fusion/script/guard.h"

#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/runtime/custom_operator.h>

#include "fusion/script/interpreted.h"
#include "fusion/translation.h"

namespace glow::fusion {
namespace {

void check_guard(jit::Stack& stack) {
  const at::Tensor expected = jit::pop(stack).toTensor();
  const at::Tensor actual = jit::pop(stack).toTensor();
  if (!actual.equal(expected)) throw GuardFailed();
}

// The interpreter would bury an exception's message in a traceback.
constinit thread_local std::string* guard_report = nullptr;

jit::Operation reporting_guard(const jit::Node* node) {
  return [line = source_line(node)](jit::Stack& stack) {
    const at::Tensor expected = jit::pop(stack).toTensor();
    const at::Tensor actual = jit::pop(stack).toTensor();
    if (actual.equal(expected)) return;
    if (guard_report && actual.numel() == 1 && expected.numel() == 1) {
      *guard_report = c10::str("the model reads ", IValue(actual.item()), " where it read ",
                               IValue(expected.item()), " when it was captured");
    }
    if (guard_report && !line.empty()) *guard_report += " (" + line + ")";
    throw GuardFailed();
  };
}

const jit::RegisterOperators guard_operators({
    jit::Operator("glow::guard(Tensor actual, Tensor expected) -> ()", check_guard,
                  c10::AliasAnalysisKind::FROM_SCHEMA),
    jit::Operator("glow::traced_guard(Tensor actual, Tensor expected) -> ()", check_guard,
                  c10::AliasAnalysisKind::CONSERVATIVE),
    jit::Operator(Symbol::fromQualString("glow::reporting_guard"), reporting_guard,
                  c10::AliasAnalysisKind::CONSERVATIVE),
});

const Symbol kTracedGuard = Symbol::fromQualString("glow::traced_guard");

void replace_guards(jit::Graph& graph, Symbol old_kind, Symbol kind) {
  std::vector<jit::Node*> guards;
  for_each_node(graph.block(), [&](jit::Node* node) {
    if (node->kind() == old_kind) guards.push_back(node);
  });
  for (jit::Node* guard : guards) {
    graph.create(kind, guard->inputs(), 0)
        ->insertBefore(guard)
        ->setSourceRange(guard->sourceRange());
    guard->destroy();
  }
}

}  // namespace

void settle_guards(jit::Graph& graph) { replace_guards(graph, kTracedGuard, kGuard); }
void protect_guards(jit::Graph& graph) { replace_guards(graph, kGuard, kTracedGuard); }

std::string first_failed_guard(const std::shared_ptr<jit::Graph>& graph, jit::Stack inputs) {
  replace_guards(*graph, kTracedGuard, Symbol::fromQualString("glow::reporting_guard"));
  std::string report = GuardFailed::kMessage;
  std::string* const outer = std::exchange(guard_report, &report);
  const auto undo = c10::make_scope_exit([&] { guard_report = outer; });
  const at::NoGradGuard no_gradients;
  try {
    Interpreted(graph, {}).run(inputs);
  } catch (const std::exception&) {
    return report;
  }
  return "the model reads a random number, or one that compiled code rounds differently";
}

}  // namespace glow::fusion
