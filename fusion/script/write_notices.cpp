#include "fusion/script/write_notices.h"

#include <torch/csrc/jit/runtime/custom_operator.h>

#include <algorithm>

#include "fusion/journal.h"
#include "fusion/script/effects.h"

namespace glow::fusion {
namespace {

template <void (Journal::*Tell)(const at::Tensor&)>
void tell_of_tensors(const IValue& value) {
  Journal* journal = Journal::innermost();
  if (journal == nullptr) return;
  if (value.isTensor()) (journal->*Tell)(value.toTensor());
  if (value.isList()) std::ranges::for_each(value.toListRef(), tell_of_tensors<Tell>);
}

const jit::RegisterOperators notice_operators({
    jit::Operator(
        "glow::before_write(Any target) -> ()",
        [](jit::Stack& stack) { tell_of_tensors<&Journal::before_write>(jit::pop(stack)); },
        c10::AliasAnalysisKind::CONSERVATIVE),
    jit::Operator(
        "glow::before_write_near(Any target) -> ()",
        [](jit::Stack& stack) { tell_of_tensors<&Journal::before_write_near>(jit::pop(stack)); },
        c10::AliasAnalysisKind::CONSERVATIVE),
    jit::Operator(
        "glow::before_any_write() -> ()",
        [](jit::Stack& /*stack*/) {
          if (Journal* journal = Journal::innermost()) journal->before_any_write();
        },
        c10::AliasAnalysisKind::CONSERVATIVE),
});

bool runs_hidden_code(const jit::Node* node) {
  const Symbol kind = node->kind();
  return kind == c10::prim::PythonOp || kind == c10::prim::CallMethod ||
         kind == c10::prim::CallFunction || kind == c10::prim::Enter || kind == c10::prim::Exit ||
         (node->hasAttribute(c10::attr::Subgraph) && kind != kFusionGroup);
}

// A custom operator may write what its schema does not admit to.
std::vector<jit::Value*> write_targets(jit::Node* node) {
  const Symbol kind = node->kind();
  if (kind.is_aten() || kind.is_prim() || kind.ns() == kFusionGroup.ns())
    return written_inputs(node);
  std::vector<jit::Value*> targets = node->inputs().vec();
  std::erase_if(targets, [](const jit::Value* value) { return !holds_tensor(*value->type()); });
  return targets;
}

std::vector<jit::Node*> writing_nodes(jit::Graph& graph) {
  std::vector<jit::Node*> nodes;
  for_each_node(graph.block(), [&](jit::Node* node) {
    if (runs_hidden_code(node) || !write_targets(node).empty()) nodes.push_back(node);
  });
  return nodes;
}

}  // namespace

std::shared_ptr<jit::Graph> with_write_notices(const std::shared_ptr<jit::Graph>& graph) {
  if (writing_nodes(*graph).empty()) return graph;
  std::shared_ptr<jit::Graph> copy = graph->copy();
  for (jit::Node* node : writing_nodes(*copy)) {
    const auto insert = [&](const char* name, c10::ArrayRef<jit::Value*> operands) {
      copy->create(Symbol::fromQualString(name), operands, 0)
          ->insertBefore(node)
          ->setSourceRange(node->sourceRange());
    };
    if (runs_hidden_code(node)) insert("glow::before_any_write", {});
    for (jit::Value* target : write_targets(node))
      insert(may_resize(node) ? "glow::before_write_near" : "glow::before_write", target);
  }
  return copy;
}

}  // namespace glow::fusion
