#include "fusion/script/constants.h"

#include <ATen/EmptyTensor.h>

#include <functional>
#include <map>

#include "fusion/modes.h"
#include "fusion/packed.h"
#include "torch_glow/runtime/mutex.h"

namespace glow::fusion {
namespace {

using Copier = std::function<at::Tensor(const at::Tensor&)>;

at::Tensor with_same_strides(const at::Tensor& weight) {
  const LastingMode lasting;
  if (weight.layout() != at::kStrided || weight.is_nested() || weight.is_quantized() ||
      weight.is_non_overlapping_and_dense()) {
    return weight.clone();
  }
  const auto span = static_cast<int64_t>(
      at::detail::computeStorageNbytes(weight.sizes(), weight.strides(), /*itemsize=*/1));
  return weight.as_strided({span}, {1}).clone().as_strided(weight.sizes(), weight.strides());
}

const void* memory_of(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return tensor.unsafeGetTensorImpl();
  return tensor.storage().unsafeGetStorageImpl();
}

class FrozenCopies {
 public:
  at::Tensor of(const c10::TypePtr& module, const at::Tensor& weight) {
    const Place place{module.get(), weight.unsafeGetTensorImpl()};
    std::unique_lock lock(mutex_);
    if (const auto found = copies_.find(place); found != copies_.end()) {
      const auto& [owner, original, copy] = found->second;
      if (auto held = copy.lock(); held && !owner.expired()) return at::Tensor(std::move(held));
    }
    // Copying a tensor may take the GIL.
    lock.unlock();
    at::Tensor copy = with_same_strides(weight);
    lock.lock();
    if (copies_.size() >= 2 * survivors_) {
      std::erase_if(copies_, [](const auto& entry) { return entry.second.copy.expired(); });
      survivors_ = copies_.size();
    }
    copies_.insert_or_assign(place,
                             Entry{module->expect<c10::ClassType>(), Weak(weight.getIntrusivePtr()),
                                   Weak(copy.getIntrusivePtr())});
    return copy;
  }

 private:
  using Place = std::pair<const c10::Type*, const c10::TensorImpl*>;
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  struct Entry {
    std::weak_ptr<c10::ClassType> owner;
    Weak original;  // Keeps the address from being given to another tensor.
    Weak copy;
  };

  Mutex mutex_;
  std::map<Place, Entry> copies_;
  size_t survivors_ = 0;  // Of the last search for dead entries.
};

// Made on loading, since a child of fork would wait for ever for a half-made local static.
FrozenCopies& frozen_copies = *new FrozenCopies;

IValue with_copies(const IValue& value, const Copier& copy) {
  if (value.isList()) {
    c10::impl::GenericList list(value.toList().elementType());
    for (const IValue& item : value.toListRef()) list.push_back(with_copies(item, copy));
    return list;
  }
  if (value.isTuple()) {
    std::vector<IValue> items;
    for (const IValue& item : value.toTupleRef().elements())
      items.push_back(with_copies(item, copy));
    return c10::ivalue::Tuple::createNamed(std::move(items), value.toTupleRef().type());
  }
  if (value.isGenericDict()) {
    c10::impl::GenericDict dict = value.toGenericDict().copy();
    for (const auto& entry : dict) entry.setValue(with_copies(entry.value(), copy));
    return dict;
  }
  const bool is_weight = value.isTensor() && value.toTensor().defined() &&
                         !value.unsafeToTensorImpl()->is_wrapped_number();
  return is_weight ? copy(value.toTensor()) : value;
}

void copy_tensors_of(jit::Node* constant, const Copier& copy) {
  const Symbol value = c10::attr::value;
  if (!constant->hasAttribute(value) || !holds_tensor(*constant->output()->type())) return;
  if (constant->kindOf(value) == jit::AttributeKind::t) {
    constant->t_(value, with_copies(constant->t(value), copy).toTensor());
  } else if (constant->kindOf(value) == jit::AttributeKind::ival) {
    constant->ival_(value, with_copies(constant->ival(value), copy));
  }
}

void copy_packed_of(jit::Node* constant) {
  const Symbol value = c10::attr::value;
  if (!constant->hasAttribute(value) || !holds_packed(*constant->output()->type())) return;
  IValue::HashIdentityIValueMap memo;
  constant->ival_(value, copy_packed(constant->ival(value), memo));
}

}  // namespace

Storages::Storages(std::span<const at::Tensor> tensors) {
  for (const at::Tensor& tensor : tensors) storages_.insert(memory_of(tensor));
}

void Storages::add(const IValue& value) {
  value.visit([&](const IValue& part) {
    if (part.isTensor()) storages_.insert(memory_of(part.toTensor()));
    return part.isObject();
  });
}

bool Storages::hold(const IValue& value) const {
  bool found = false;
  value.visit([&](const IValue& part) {
    found |= part.isTensor() && storages_.contains(memory_of(part.toTensor()));
    return found || part.isObject();
  });
  return found;
}

void own_constants(jit::Graph& graph, std::span<const at::Tensor> owned) {
  const Storages kept(owned);
  const Copier copy = [&](const at::Tensor& tensor) {
    return kept.hold(tensor) ? tensor : with_same_strides(tensor);
  };
  for_each_node(graph.block(), [&](jit::Node* node) {
    if (node->kind() != c10::prim::Constant) return;
    copy_tensors_of(node, copy);
    copy_packed_of(node);
  });
}

void own_frozen_constant(jit::Node* constant) {
  const c10::TypePtr& module = constant->owningGraph()->inputs()[0]->type();
  copy_tensors_of(constant,
                  [&](const at::Tensor& tensor) { return frozen_copies.of(module, tensor); });
}

}  // namespace glow::fusion
