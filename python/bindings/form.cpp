#include "python/bindings/form.h"

#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <bit>

#include "python/bindings/layouts.h"

namespace glow::python {

bool Form::read(PyObject* args, PyObject* kwargs, size_t longest) {
  longest_ = longest;
  return add(args) && (kwargs == nullptr || PyDict_GET_SIZE(kwargs) == 0 || add(kwargs));
}

bool Form::add(PyObject* value) {
  if (key.size() >= longest_) return false;
  if (PyTuple_CheckExact(value) || PyList_CheckExact(value) || PyDict_CheckExact(value))
    return add_container(value);
  return THPVariable_CheckExact(value) ? add_tensor(value) : append_plain(value, key);
}

bool Form::add_tensor(PyObject* object) {
  const at::Tensor& tensor = THPVariable_Unpack(object);
  if (tensor.layout() != at::kStrided || tensor.is_nested() ||
      (tensor.requires_grad() && at::GradMode::is_enabled())) {
    return false;
  }
  // A model may behave differently when two of its arguments are one object.
  const int64_t place = std::ranges::find(tensors, object) - tensors.begin();
  if (place == std::ssize(tensors)) tensors.push_back(object);
  key.append({place, static_cast<int64_t>(tensor.scalar_type()), tensor.dim(),
              static_cast<int64_t>(tensor.device().type()), tensor.device().index()});
  return true;
}

bool Form::add_container(PyObject* container) {
  const Py_ssize_t length = PyObject_Length(container);
  key.append({std::bit_cast<intptr_t>(Py_TYPE(container)), length});
  if (length == 0 && PyTuple_CheckExact(container)) return true;
  if (std::ranges::count(containers_, container) > 0) return false;
  containers_.push_back(container);
  if (!PyDict_CheckExact(container))
    return std::ranges::all_of(items_of(container), [&](PyObject* item) { return add(item); });
  PyObject *name = nullptr, *item = nullptr;
  for (Py_ssize_t place = 0; PyDict_Next(container, &place, &name, &item) != 0;) {
    if (!add(name) || !add(item)) return false;
  }
  return true;
}

}  // namespace glow::python
