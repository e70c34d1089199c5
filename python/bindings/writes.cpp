#include "python/bindings/writes.h"

#include <ATen/core/grad_mode.h>
#include <torch/csrc/utils/pybind.h>

#include "fusion/script/effects.h"

#include "fusion/journal.h"

namespace glow::python {
namespace {

thread_local Writes* innermost_writes = nullptr;

const c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return nullptr;
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

class WriteLog {
 public:
  explicit WriteLog(const std::vector<at::Tensor>& tensors) {
    writes_.emplace(tensors, [this](size_t place) { places_.push_back(place); });
  }

  std::vector<size_t> take() { return std::exchange(places_, {}); }
  void set_paused(bool paused) {
    if (writes_) writes_->set_paused(paused);
  }
  void close() { writes_.reset(); }

 private:
  std::vector<size_t> places_;
  std::optional<Writes> writes_;
};

}  // namespace

Writes::Writes(std::span<const at::Tensor> tensors, std::function<void(size_t)> notice)
    : notice_(std::move(notice)) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (const auto* storage = storage_of(tensors[i])) waiting_.emplace(storage, i);
  }
  if (waiting_.empty()) return;
  recording_.emplace();
  callback_ = at::addThreadLocalCallback(at::RecordFunctionCallback(before_operator)
                                             .needsInputs(true)
                                             .scopes({at::RecordScope::FUNCTION}));
  outer_ = std::exchange(innermost_writes, this);
}

Writes::~Writes() {
  if (!recording_) return;
  innermost_writes = outer_;
  at::removeCallback(callback_);
}

void Writes::before_direct_write(const at::Tensor& tensor) {
  if (innermost_writes != nullptr && !innermost_writes->is_paused_) before_write(tensor);
}

void Writes::set_paused(bool paused) {
  is_paused_ = paused;
  if (recording_) (paused ? at::disableCallback : at::reenableCallback)(callback_);
}

std::unique_ptr<at::ObserverContext> Writes::before_operator(const at::RecordFunction& call) {
  const auto inputs = call.inputs();
  // Asking for the schema copies it, which takes longer than a small operator.
  if (std::ranges::none_of(inputs, is_awaited)) return nullptr;
  const std::optional<c10::FunctionSchema> schema = call.operator_schema();
  for (size_t i = 0; schema && i < std::min(inputs.size(), schema->arguments().size()); ++i) {
    if (fusion::is_declared_written(schema->arguments()[i])) before_write(inputs[i]);
  }
  return nullptr;
}

bool Writes::is_awaited(const c10::IValue& value) {
  if (value.isList()) return std::ranges::any_of(value.toListRef(), is_awaited);
  if (!value.isTensor()) return false;
  for (const Writes* each = innermost_writes; each != nullptr; each = each->outer_) {
    if (each->waiting_.contains(storage_of(value.toTensor()))) return true;
  }
  return false;
}

void Writes::before_write(const c10::IValue& value) {
  if (value.isList()) std::ranges::for_each(value.toListRef(), before_write);
  if (!value.isTensor()) return;
  // Neither the tracer nor a dispatch mode may see what `notice` does.
  const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set,
                                               c10::default_excluded_set);
  const at::NoGradGuard no_gradients;
  for (Writes* each = innermost_writes; each != nullptr; each = each->outer_) {
    while (const auto entry = each->waiting_.extract(storage_of(value.toTensor())))
      each->notice_(entry.mapped());
  }
}

void bind_writes(pybind11::module_& module) {
  fusion::set_write_listener(Writes::before_direct_write);
  pybind11::class_<WriteLog>(module, "WriteLog")
      .def(pybind11::init<const std::vector<at::Tensor>&>())
      .def("take", &WriteLog::take)
      .def("set_paused", &WriteLog::set_paused)
      .def("close", &WriteLog::close);
}

}  // namespace glow::python
