#include "python/bindings/copies.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/jit/python/pybind.h>

#include <cstring>

#include "fusion/host.h"
#include "fusion/packed.h"
#include "fusion/script/constants.h"
#include "fusion/script/snapshot.h"
#include "python/bindings/writes.h"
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

bool is_packed(const torch::jit::Object& object) { return fusion::is_packed(object._ivalue()); }

torch::jit::Object clone_packed(const torch::jit::Object& packed) {
  c10::IValue::HashIdentityIValueMap memo;
  return fusion::copy_packed(packed._ivalue(), memo).toObject();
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
  return {fusion::copy_module(module._ivalue(), memo).toObject()};
}

// Keeps the elements that tensors had when it began. A bulk tensor is only cloned when an operator
// on this thread is about to write to its storage, which few models do.
class Backup {
 public:
  explicit Backup(std::vector<at::Tensor> tensors)
      : tensors_(std::move(tensors)), clones_(tensors_.size()) {
    std::vector<at::Tensor> bulk(tensors_.size());
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (is_bulk(tensors_[i])) {
        bulk[i] = tensors_[i];
      } else {
        clones_[i] = tensors_[i].clone();
      }
    }
    writes_.emplace(bulk, [this](size_t i) { clones_[i] = tensors_[i].clone(); });
  }

  // Stops watching, and gives the clones that were made.
  std::vector<std::optional<at::Tensor>> finish() {
    writes_.reset();
    return std::move(clones_);
  }

 private:
  std::vector<at::Tensor> tensors_;
  std::vector<std::optional<at::Tensor>> clones_;
  std::optional<Writes> writes_;
};

}  // namespace

void bind_copies(pybind11::module_& module) {
  module.def("is_packed", is_packed);
  module.def("clone_packed", clone_packed);
  module.def("clone_bulk", clone_bulk);
  module.def("clone_script", clone_script);
  module.def("own_constants", [](torch::jit::Graph& graph, const std::vector<at::Tensor>& owned) {
    fusion::own_constants(graph, owned);
  });
  pybind11::class_<Backup>(module, "Backup")
      .def(pybind11::init<std::vector<at::Tensor>>())
      .def("finish", &Backup::finish);
}

}  // namespace glow::python
