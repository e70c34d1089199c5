#include "python/bindings/attributes.h"

#include <torch/csrc/jit/python/pybind.h>

#include <bit>

namespace glow::python {
namespace {

bool are_identical(const c10::IValue& a, const c10::IValue& b) {
  if (!a.isDouble() || !b.isDouble()) return a.is(b);
  return std::bit_cast<uint64_t>(a.toDouble()) == std::bit_cast<uint64_t>(b.toDouble());
}

// One attribute as it was, with the items that it had if it is a list or a dict.
class Attribute {
 public:
  Attribute(torch::jit::ObjectPtr object, size_t place)
      : object_(std::move(object)), place_(place), value_(object_->getSlot(place)) {
    if (value_.isList()) items_ = value_.toList().copy();
    if (value_.isGenericDict()) items_ = value_.toGenericDict().copy();
  }

  bool has_changed() const {
    return !are_identical(object_->getSlot(place_), value_) || !has_its_items();
  }

  // Other threads may be reading a module that has no such state, so that is left alone.
  void restore() const {
    if (has_changed()) object_->setSlot(place_, has_its_items() ? value_ : items_);
  }

 private:
  bool has_its_items() const {
    if (items_.isList())
      return std::ranges::equal(value_.toListRef(), items_.toListRef(), are_identical);
    if (!items_.isGenericDict()) return true;
    const auto now = value_.toGenericDict(), before = items_.toGenericDict();
    return std::equal(
        now.begin(), now.end(), before.begin(), before.end(), [](const auto& a, const auto& b) {
          return are_identical(a.key(), b.key()) && are_identical(a.value(), b.value());
        });
  }

  torch::jit::ObjectPtr object_;
  size_t place_;
  c10::IValue value_, items_;
};

// Those of a module and of all its submodules.
class Attributes {
 public:
  explicit Attributes(const torch::jit::Module& module) {
    for (const torch::jit::Module& part : module.modules()) {
      for (size_t i = 0; i < part._ivalue()->slots().size(); ++i)
        all_.emplace_back(part._ivalue(), i);
    }
  }

  bool have_changed() const { return std::ranges::any_of(all_, &Attribute::has_changed); }
  void drop_changed() { std::erase_if(all_, std::mem_fn(&Attribute::has_changed)); }
  void restore() const { std::ranges::for_each(all_, &Attribute::restore); }

 private:
  std::vector<Attribute> all_;
};

}  // namespace

void bind_attributes(pybind11::module_& module) {
  pybind11::class_<Attributes>(module, "Attributes")
      .def(pybind11::init<const torch::jit::Module&>())
      .def("have_changed", &Attributes::have_changed)
      .def("drop_changed", &Attributes::drop_changed)
      .def("restore", &Attributes::restore);
}

}  // namespace glow::python
