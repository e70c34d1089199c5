#include "python/bindings/writes.h"

#include <ATen/core/grad_mode.h>
#include <torch/csrc/utils/pybind.h>

namespace glow::python {
namespace {

thread_local Writes* innermost_writes = nullptr;

const c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return nullptr;
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

// Which memory a tensor had, how it lay there, and how many writes PyTorch had counted.
struct Mark {
  explicit Mark(const at::Tensor& tensor)
      : type(tensor.scalar_type()), version(version_of(tensor)) {
    if (!is_strided(tensor)) return;
    storage = tensor.storage();
    offset = tensor.storage_offset();
    sizes = tensor.sizes();
    strides = tensor.strides();
  }

  static bool is_strided(const at::Tensor& tensor) {
    return tensor.has_storage() && tensor.layout() == at::kStrided && !tensor.is_nested();
  }
  static int64_t version_of(const at::Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->version_counter().enabled() ? tensor._version() : 0;
  }

  bool places(const at::Tensor& tensor) const {
    if (tensor.scalar_type() != type) return false;
    return !is_strided(tensor) ||
           (tensor.storage().is_alias_of(storage) && tensor.storage_offset() == offset &&
            tensor.sizes() == sizes && tensor.strides() == strides);
  }

  at::ScalarType type;
  int64_t version, offset = 0;
  c10::Storage storage;
  at::DimVector sizes, strides;
};

// Tells what has been done to tensors at any time, unless it was a write that is not counted.
class Marks {
 public:
  explicit Marks(const std::vector<at::Tensor>& tensors) {
    for (const at::Tensor& tensor : tensors) all_.emplace_back(tensor, Mark(tensor));
  }

  bool have_moved() const {
    return std::ranges::any_of(all_,
                               [](const auto& each) { return !each.second.places(each.first); });
  }

  // The places of those that were moved or written since the last time.
  std::vector<size_t> take_changed() {
    std::vector<size_t> places;
    for (size_t i = 0; i < all_.size(); ++i) {
      const auto& [tensor, mark] = all_[i];
      if (!mark.places(tensor) || Mark::version_of(tensor) != mark.version) places.push_back(i);
    }
    for (const size_t i : places) all_[i].second = Mark(all_[i].first);
    return places;
  }

 private:
  std::vector<std::pair<at::Tensor, Mark>> all_;
};

class WriteLog {
 public:
  explicit WriteLog(const std::vector<at::Tensor>& tensors) {
    writes_.emplace(tensors, [this](size_t place) { places_.push_back(place); });
  }

  std::vector<size_t> take() { return std::exchange(places_, {}); }
  void set_paused(bool paused) const {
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

void Writes::set_paused(bool paused) const {
  if (recording_) (paused ? at::disableCallback : at::reenableCallback)(callback_);
}

std::unique_ptr<at::ObserverContext> Writes::before_operator(const at::RecordFunction& call) {
  const auto inputs = call.inputs();
  // Asking for the schema copies it, which takes longer than a small operator.
  if (std::ranges::none_of(inputs, is_awaited)) return nullptr;
  const std::optional<c10::FunctionSchema> schema = call.operator_schema();
  for (size_t i = 0; schema && i < std::min(inputs.size(), schema->arguments().size()); ++i) {
    const c10::AliasInfo* alias = schema->arguments()[i].alias_info();
    if (alias && (alias->isWrite() ||
                  std::ranges::any_of(alias->containedTypes(), &c10::AliasInfo::isWrite))) {
      before_write(inputs[i]);
    }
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
  pybind11::class_<Marks>(module, "Marks")
      .def(pybind11::init<const std::vector<at::Tensor>&>())
      .def("have_moved", &Marks::have_moved)
      .def("take_changed", &Marks::take_changed);
  pybind11::class_<WriteLog>(module, "WriteLog")
      .def(pybind11::init<const std::vector<at::Tensor>&>())
      .def("take", &WriteLog::take)
      .def("set_paused", &WriteLog::set_paused)
      .def("close", &WriteLog::close);
}

}  // namespace glow::python
