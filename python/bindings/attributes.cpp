#include "python/bindings/attributes.h"

#include <torch/csrc/jit/python/pybind.h>

#include <bit>
#include <set>

namespace glow::python {
namespace {

namespace jit = torch::jit;
using c10::IValue;
using Names = std::set<std::string>;

bool are_identical(const IValue& a, const IValue& b) {
  if (!a.isDouble() || !b.isDouble()) return a.is(b);
  return std::bit_cast<uint64_t>(a.toDouble()) == std::bit_cast<uint64_t>(b.toDouble());
}

// One attribute of an object, or the items of a list or a dict, as they were.
class Record {
 public:
  Record(const IValue& object, size_t place)
      : holder_(object), place_(place), earlier_(object.toObjectRef().getSlot(place)) {}
  explicit Record(const IValue& container)
      : holder_(container),
        earlier_(container.isList() ? IValue(container.toList().copy())
                                    : IValue(container.toGenericDict().copy())) {}

  bool has_changed() const {
    if (holder_.isObject()) return !are_identical(holder_.toObjectRef().getSlot(place_), earlier_);
    if (holder_.isList())
      return !std::ranges::equal(holder_.toListRef(), earlier_.toListRef(), are_identical);
    const auto now = holder_.toGenericDict(), before = earlier_.toGenericDict();
    return !std::equal(
        now.begin(), now.end(), before.begin(), before.end(), [](const auto& a, const auto& b) {
          return are_identical(a.key(), b.key()) && are_identical(a.value(), b.value());
        });
  }

  // Other threads may be reading a module that has no such state, so that is left alone.
  void restore() const {
    if (!has_changed()) return;
    if (holder_.isObject()) {
      holder_.toObjectRef().setSlot(place_, earlier_);
    } else if (holder_.isList()) {
      holder_.toList().clear();
      holder_.toList().append(earlier_.toList().copy());
    } else {
      const auto dict = holder_.toGenericDict();
      dict.clear();
      for (const auto& entry : earlier_.toGenericDict()) dict.insert(entry.key(), entry.value());
    }
  }

 private:
  IValue holder_;
  size_t place_ = 0;
  IValue earlier_;
};

// All that a module holds, at any depth, but for the attributes with the `ignored` names.
class Attributes {
 public:
  Attributes(const jit::Module& module, const Names& ignored) { add(module._ivalue(), ignored); }

  bool have_changed() const { return std::ranges::any_of(records_, &Record::has_changed); }
  void drop_changed() { std::erase_if(records_, std::mem_fn(&Record::has_changed)); }
  void restore() const { std::ranges::for_each(records_, &Record::restore); }
  const std::vector<at::Tensor>& tensors() const { return tensors_; }

 private:
  void add(const IValue& value, const Names& ignored) {
    if (value.isTensor()) {
      if (value.toTensor().defined()) tensors_.push_back(value.toTensor());
    } else if (value.isTuple()) {
      for (const IValue& item : value.toTupleRef().elements()) add(item, ignored);
    } else if (value.isList()) {
      records_.emplace_back(value);
      for (const IValue& item : value.toListRef()) add(item, ignored);
    } else if (value.isGenericDict()) {
      records_.emplace_back(value);
      for (const auto& entry : value.toGenericDict()) add(entry.value(), ignored);
    } else if (value.isObject()) {
      const auto& object = value.toObjectRef();
      const c10::ClassTypePtr type = object.type();
      for (size_t i = 0; i < std::min(object.slots().size(), type->numAttributes()); ++i) {
        if (ignored.contains(type->getAttributeName(i))) continue;
        records_.emplace_back(value, i);
        add(object.getSlot(i), ignored);
      }
    }
  }

  std::vector<Record> records_;
  std::vector<at::Tensor> tensors_;
};

}  // namespace

void bind_attributes(pybind11::module_& module) {
  pybind11::class_<Attributes>(module, "Attributes")
      .def(pybind11::init<const jit::Module&, const Names&>(), pybind11::arg("module"),
           pybind11::arg("ignored") = Names())
      .def("have_changed", &Attributes::have_changed)
      .def("drop_changed", &Attributes::drop_changed)
      .def("restore", &Attributes::restore)
      .def("tensors", &Attributes::tensors);
}

}  // namespace glow::python
