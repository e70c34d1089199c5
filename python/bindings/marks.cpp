#include "python/bindings/marks.h"

#include <torch/csrc/utils/pybind.h>

#include <algorithm>

namespace glow::python {
namespace {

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

  // NumPy fixes the size of the memory that it is given, and counts no write to it.
  bool is_newly_lent() const { return !was_lent && storage && !storage.resizable(); }

  bool places(const at::Tensor& tensor) const {
    if (tensor.scalar_type() != type) return false;
    return !is_strided(tensor) ||
           (tensor.storage().is_alias_of(storage) && tensor.storage_offset() == offset &&
            tensor.sizes() == sizes && tensor.strides() == strides);
  }

  at::ScalarType type;
  int64_t version, offset = 0;
  c10::Storage storage;
  bool was_lent = false;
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

  // The places of those that were moved, written or lent to NumPy since the last time.
  std::vector<size_t> take_changed() {
    std::vector<size_t> places;
    for (size_t i = 0; i < all_.size(); ++i) {
      const auto& [tensor, mark] = all_[i];
      if (!mark.places(tensor) || Mark::version_of(tensor) != mark.version || mark.is_newly_lent())
        places.push_back(i);
    }
    for (const size_t i : places) {
      Mark& mark = all_[i].second = Mark(all_[i].first);
      mark.was_lent = mark.is_newly_lent();
    }
    return places;
  }

 private:
  std::vector<std::pair<at::Tensor, Mark>> all_;
};

}  // namespace

void bind_marks(pybind11::module_& module) {
  pybind11::class_<Marks>(module, "Marks")
      .def(pybind11::init<const std::vector<at::Tensor>&>())
      .def("have_moved", &Marks::have_moved)
      .def("take_changed", &Marks::take_changed);
}

}  // namespace glow::python
