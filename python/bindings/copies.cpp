#include "python/bindings/copies.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/grad_mode.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/jit/python/pybind.h>

#include <cstring>

#include "fusion/host.h"
#include "fusion/script/constants.h"
#include "fusion/script/snapshot.h"
#include "torch_glow/runtime/pages.h"
#include "torch_glow/runtime/tasks.h"

namespace glow::python {
namespace {

// Smaller tensors are cloned in the ordinary way before anything else could be set up.
constexpr size_t kLargeBytes = 64 << 10;
constexpr int64_t kCopiedAtOnce = 1 << 20;

// Whether it is large, and nothing but a run of bytes in main memory.
bool is_bulk(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kPlain{c10::DispatchKey::CPU, c10::DispatchKey::AutogradCPU,
                                       c10::DispatchKey::ADInplaceOrView,
                                       c10::DispatchKey::AutocastCPU};
  return tensor.defined() && (tensor.key_set() | kPlain) == kPlain &&
         tensor.is_non_overlapping_and_dense() && tensor.nbytes() >= kLargeBytes &&
         tensor.storage().nbytes() >= tensor.nbytes() + tensor.storage_offset() * tensor.itemsize();
}

at::Tensor tensor_like(const at::Tensor& model, std::shared_ptr<std::byte> memory) {
  using Owner = std::shared_ptr<std::byte>;
  void* const start = memory.get();
  c10::DataPtr data(
      start, new Owner(std::move(memory)), [](void* owner) { delete static_cast<Owner*>(owner); },
      c10::kCPU);
  c10::Storage storage(c10::Storage::use_byte_size_t(), model.nbytes(), std::move(data),
                       c10::GetCPUAllocator(), true);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides());
  return tensor;
}

// Clones of the bulk tensors among these, in one block of huge pages; the others get nothing.
// Cloning one by one spends most of its time on page faults.
std::vector<std::optional<at::Tensor>> clone_bulk(const std::vector<at::Tensor>& tensors) {
  std::vector<size_t> chosen;
  std::vector<int64_t> sizes;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!is_bulk(tensors[i])) continue;
    chosen.push_back(i);
    sizes.push_back(static_cast<int64_t>(tensors[i].nbytes()));
  }
  struct Piece {
    std::byte* to;
    const std::byte* from;
    int64_t bytes;
  };
  const Host& host = fusion::torch_host();
  const auto parts = allocate_together(host, sizes);
  std::vector<std::optional<at::Tensor>> clones(tensors.size());
  std::vector<Piece> pieces;
  for (size_t i = 0; i < chosen.size(); ++i) {
    const at::Tensor& tensor = tensors[chosen[i]];
    clones[chosen[i]] = tensor_like(tensor, parts[i]);
    const auto* from = static_cast<const std::byte*>(tensor.const_data_ptr());
    for (int64_t at = 0; at < sizes[i]; at += kCopiedAtOnce)
      pieces.push_back({parts[i].get() + at, from + at, std::min(kCopiedAtOnce, sizes[i] - at)});
  }
  run_tasks(host, host.thread_count(), pieces.size(),
            [&](size_t i) { std::memcpy(pieces[i].to, pieces[i].from, pieces[i].bytes); });
  return clones;
}

// A deep copy of a TorchScript module.
torch::jit::Module clone_script(const torch::jit::Module& module) {
  auto memo = fusion::copies_of_views(module._ivalue());
  std::vector<at::Tensor> tensors;
  std::unordered_set<const void*> seen;
  for (const c10::IValue& value : module.attributes(true)) {
    if (value.isTensor() && !memo.contains(value) && seen.insert(value.unsafeToTensorImpl()).second)
      tensors.push_back(value.toTensor());
  }
  const auto clones = clone_bulk(tensors);
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (const auto& clone = clones[i]) memo.emplace(tensors[i], *clone);
  }
  return {c10::IValue(module._ivalue()).deepcopy(memo).toObject()};
}

// Returns a function that undoes what scripted code assigns to the module's attributes, or to the
// lists and dicts that they hold.
std::function<void()> remember_attributes(const torch::jit::Module& module) {
  struct Slot {
    torch::jit::ObjectPtr object;
    size_t place;
    c10::IValue value, items;
  };
  const auto copy_items = [](const c10::IValue& value) -> c10::IValue {
    if (value.isList()) return value.toList().copy();
    return value.isGenericDict() ? c10::IValue(value.toGenericDict().copy()) : c10::IValue();
  };
  std::vector<Slot> slots;
  for (const torch::jit::Module& part : module.modules()) {
    const auto& values = part._ivalue()->slots();
    for (size_t i = 0; i < values.size(); ++i)
      slots.push_back({part._ivalue(), i, values[i], copy_items(values[i])});
  }
  // Other threads may be reading a module that has no such state, so that is left alone.
  const auto same = [](const c10::IValue& a, const c10::IValue& b) { return a.is(b); };
  const auto same_entry = [=](const auto& a, const auto& b) {
    return same(a.key(), b.key()) && same(a.value(), b.value());
  };
  return [=] {
    for (const auto& [object, place, value, items] : slots) {
      bool is_intact = true;
      if (items.isList()) {
        is_intact = std::ranges::equal(value.toListRef(), items.toListRef(), same);
      } else if (items.isGenericDict()) {
        const auto now = value.toGenericDict(), before = items.toGenericDict();
        is_intact = std::equal(now.begin(), now.end(), before.begin(), before.end(), same_entry);
      }
      if (!is_intact || !object->getSlot(place).is(value))
        object->setSlot(place, is_intact ? value : items);
    }
  };
}

// Keeps the elements that tensors had when it began. A bulk tensor is only cloned when an operator
// on this thread is about to write to its storage, which few models do.
class Backup {
 public:
  explicit Backup(std::vector<at::Tensor> tensors)
      : tensors_(std::move(tensors)), clones_(tensors_.size()) {
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (is_bulk(tensors_[i])) {
        waiting_.emplace(tensors_[i].storage().unsafeGetStorageImpl(), i);
      } else {
        clones_[i] = tensors_[i].clone();
      }
    }
    if (waiting_.empty()) return;
    recording_.emplace();
    callback_ = at::addThreadLocalCallback(at::RecordFunctionCallback(before_operator)
                                               .needsInputs(true)
                                               .scopes({at::RecordScope::FUNCTION}));
    outer_ = std::exchange(innermost, this);
  }

  // Stops watching, and gives the clones that were made.
  std::vector<std::optional<at::Tensor>> finish() {
    if (recording_) {
      innermost = outer_;
      at::removeCallback(callback_);
      recording_.reset();
    }
    return std::move(clones_);
  }

 private:
  static std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& call) {
    const std::optional<c10::FunctionSchema> schema = call.operator_schema();
    const auto inputs = call.inputs();
    for (size_t i = 0; schema && i < std::min(inputs.size(), schema->arguments().size()); ++i) {
      const c10::AliasInfo* alias = schema->arguments()[i].alias_info();
      if (alias && (alias->isWrite() ||
                    std::ranges::any_of(alias->containedTypes(), &c10::AliasInfo::isWrite))) {
        before_write(inputs[i]);
      }
    }
    return nullptr;
  }

  static void before_write(const c10::IValue& value) {
    if (value.isList()) std::ranges::for_each(value.toListRef(), before_write);
    if (!value.isTensor() || !value.toTensor().has_storage()) return;
    const c10::StorageImpl* storage =
        value.unsafeToTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
    // Neither the tracer nor a dispatch mode may see the clone.
    const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set,
                                                 c10::default_excluded_set);
    const at::NoGradGuard no_gradients;
    for (Backup* backup = innermost; backup != nullptr; backup = backup->outer_) {
      while (const auto entry = backup->waiting_.extract(storage))
        backup->clones_[entry.mapped()] = backup->tensors_[entry.mapped()].clone();
    }
  }

  static inline thread_local Backup* innermost = nullptr;

  std::vector<at::Tensor> tensors_;
  std::vector<std::optional<at::Tensor>> clones_;
  std::unordered_multimap<const c10::StorageImpl*, size_t> waiting_;
  std::optional<at::RecordFunctionGuard> recording_;
  at::CallbackHandle callback_ = 0;
  Backup* outer_ = nullptr;
};

}  // namespace

void bind_copies(pybind11::module_& module) {
  module.def("clone_bulk", clone_bulk);
  module.def("clone_script", clone_script);
  module.def("own_constants", [](torch::jit::Graph& graph, const std::vector<at::Tensor>& owned) {
    fusion::own_constants(graph, owned);
  });
  module.def("remember_attributes", [](const torch::jit::Module& script) {
    return pybind11::cpp_function(remember_attributes(script));
  });
  pybind11::class_<Backup>(module, "Backup")
      .def(pybind11::init<std::vector<at::Tensor>>())
      .def("finish", &Backup::finish);
}

}  // namespace glow::python
