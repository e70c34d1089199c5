#include "fusion/script/snapshot.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/jit/passes/constant_propagation.h>

#include <map>

#include "fusion/modes.h"
#include "fusion/packed.h"
#include "fusion/script/effects.h"

namespace glow::fusion {
namespace {

using Reads = std::vector<std::pair<jit::Node*, IValue>>;
using Memory = std::pair<const void*, at::ScalarType>;

// Of a tensor that its sizes, strides and offset describe.
std::optional<Memory> plain_memory(const IValue& value) {
  if (!value.isTensor()) return std::nullopt;
  const at::Tensor& tensor = value.toTensor();
  if (!tensor.has_storage() || tensor.is_quantized() || tensor.is_nested() || tensor.is_conj() ||
      tensor.is_neg()) {
    return std::nullopt;
  }
  return Memory(tensor.storage().unsafeGetStorageImpl(), tensor.scalar_type());
}

at::Tensor all_memory_of(const at::Tensor& tensor) {
  const LastingMode lasting;
  return at::empty({0}, tensor.options()).set_(tensor.storage());
}

Reads stable_reads(const std::shared_ptr<jit::Graph>& graph, const IValue& module,
                   const Effects& effects) {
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

// The memory that is read through several tensors, and perhaps written.
std::map<Memory, jit::Value*> shared_state(const Reads& reads, const Effects& effects) {
  std::map<Memory, IValue::HashIdentityIValues> families;
  for (const auto& [node, value] : reads) {
    if (const auto memory = plain_memory(value)) families[*memory].insert(value);
  }
  std::map<Memory, jit::Value*> shared;
  for (const auto& [node, value] : reads) {
    const auto memory = plain_memory(value);
    if (memory && families[*memory].size() > 1 && effects.is_written(node->output()))
      shared.emplace(*memory, nullptr);
  }
  return shared;
}

void fold(const std::shared_ptr<jit::Graph>& graph, const IValue& module, bool tensors) {
  const Effects effects(graph);
  const Reads reads = stable_reads(graph, module, effects);
  auto bases = shared_state(reads, effects);
  // One node for each tensor, so that alias analysis sees a write to it from every read.
  std::unordered_map<const void*, jit::Value*> constants;
  const jit::WithInsertPoint at_start(graph->prependNode(graph->createNone()));
  for (const auto& [node, value] : reads) {
    if (!tensors && !value.isNone() && holds_tensor(*node->output()->type())) continue;
    jit::Value* fresh = nullptr;
    jit::Value*& constant = value.isTensor() ? constants[value.unsafeToTensorImpl()] : fresh;
    // And views of one node for tensors that share memory.
    if (const auto memory = plain_memory(value); !constant && memory && bases.contains(*memory)) {
      const at::Tensor& view = value.toTensor();
      jit::Value*& base = bases[*memory];
      if (!base) base = graph->insertConstant(all_memory_of(view));
      constant =
          graph->insert(c10::aten::as_strided,
                        {base, view.sizes().vec(), view.strides().vec(), view.storage_offset()});
    }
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

IValue::HashIdentityIValueMap copies_of_views(const IValue& whole) {
  std::map<Memory, IValue::HashIdentityIValues> families;
  whole.visit([&](const IValue& value) {
    if (const auto memory = plain_memory(value)) families[*memory].insert(value);
    return false;
  });
  IValue::HashIdentityIValueMap copies;
  for (const auto& [key, family] : families) {
    if (family.size() == 1) continue;
    const at::Tensor whole_copy = all_memory_of(family.begin()->toTensor()).clone();
    for (const IValue& member : family) {
      const at::Tensor& view = member.toTensor();
      copies.emplace(member, at::empty({0}, view.options())
                                 .set_(whole_copy.storage(), view.storage_offset(), view.sizes(),
                                       view.strides()));
    }
  }
  return copies;
}

}  // namespace glow::fusion
