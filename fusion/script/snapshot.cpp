#include "fusion/script/snapshot.h"

#include <torch/csrc/jit/passes/constant_propagation.h>

#include "fusion/packed.h"
#include "fusion/script/effects.h"

namespace glow::fusion {
namespace {

using Reads = std::vector<std::pair<jit::Node*, IValue>>;

Reads stable_reads(const std::shared_ptr<jit::Graph>& graph, const IValue& module) {
  const Effects effects(graph);
  std::unordered_map<const jit::Value*, IValue> objects{{graph->inputs()[0], module}};
  Reads reads;
  for_each_node(graph->block(), [&](jit::Node* node) {
    if (node->kind() != c10::prim::GetAttr) return;
    const auto owner = objects.find(node->input());
    if (owner == objects.end() || effects.is_assigned(node->s(c10::attr::name))) return;
    IValue value = owner->second.toObjectRef().getAttr(node->s(c10::attr::name));
    if (value.isObject() && !is_packed(value)) {
      objects.emplace(node->output(), std::move(value));
    } else if (is_keyable(node->output()) &&
               (value.isTensor() || !effects.is_written(node->output()))) {
      reads.emplace_back(node, std::move(value));
    }
  });
  return reads;
}

void fold(const std::shared_ptr<jit::Graph>& graph, const IValue& module, bool tensors) {
  // One node for each tensor, so that alias analysis sees a write to it from every read.
  std::unordered_map<const void*, jit::Value*> constants;
  const jit::WithInsertPoint at_start(graph->prependNode(graph->createNone()));
  for (const auto& [node, value] : stable_reads(graph, module)) {
    if (!tensors && !value.isNone() && holds_tensor(*node->output()->type())) continue;
    jit::Value* fresh = nullptr;
    jit::Value*& constant = value.isTensor() ? constants[value.unsafeToTensorImpl()] : fresh;
    if (!constant) constant = jit::tryInsertConstant(*graph, value).value_or(nullptr);
    if (!constant) continue;
    node->output()->replaceAllUsesWith(constant);
    node->destroy();
  }
}

}  // namespace

void fold_attributes(std::shared_ptr<jit::Graph>& graph, const IValue& module) {
  // The branches on `training` go first, and their writes with them. Tensors come last, because
  // propagation would drop a write to a constant as dead code.
  fold(graph, module, false);
  jit::ConstantPropagationImmutableTypes(graph);
  fold(graph, module, true);
}

}  // namespace glow::fusion
