#include "python/bindings/form.h"

#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <bit>

#include "python/bindings/layouts.h"

namespace glow::python {
namespace {

namespace py = pybind11;

PyTypeObject* type_object(const py::type& kind) {
  return reinterpret_cast<PyTypeObject*>(kind.ptr());
}

bool has_attribute(PyTypeObject* type, PyObject* name) {
  return PyObject_HasAttr(reinterpret_cast<PyObject*>(type), name) != 0;
}

// Whether its items are all that an instance holds, as with a named tuple.
bool is_bare_tuple(PyTypeObject* type) {
  static PyObject* const kMake = PyUnicode_InternFromString("_make");
  return type->tp_base == &PyTuple_Type && type->tp_dictoffset == 0 && has_attribute(type, kMake);
}

// Whether it is a dataclass whose instances hold nothing outside their `__dict__`.
bool is_bare_dataclass(PyTypeObject* type) {
  static PyObject* const kFields = PyUnicode_InternFromString("__dataclass_fields__");
  static PyObject* const kSlots = PyUnicode_InternFromString("__slots__");
  return type->tp_new == PyBaseObject_Type.tp_new && has_attribute(type, kFields) &&
         !has_attribute(type, kSlots);
}

bool has_own_attributes(PyObject* object) {
  PyObject** attributes = _PyObject_GetDictPtr(object);
  return attributes != nullptr && *attributes != nullptr && PyDict_GET_SIZE(*attributes) > 0;
}

}  // namespace

bool Form::read(PyObject* args, PyObject* kwargs, size_t longest) {
  longest_ = longest;
  return add(args) && (kwargs == nullptr || PyDict_GET_SIZE(kwargs) == 0 || add(kwargs));
}

bool Form::add(PyObject* value) {
  if (key.size() >= longest_) return false;
  if (THPVariable_CheckExact(value)) return add_tensor(value);
  PyTypeObject* type = Py_TYPE(value);
  if (type == &PyTuple_Type || type == &PyList_Type || type == &PyDict_Type || is_bare_tuple(type))
    return add_container(value);
  // Either way, the key gets the type.
  if (append_plain(value, key)) return true;
  if (!is_bare_dataclass(type)) return false;
  const auto attributes =
      py::reinterpret_steal<py::object>(PyObject_GenericGetDict(value, nullptr));
  if (!attributes) PyErr_Clear();
  return attributes && add(attributes.ptr());
}

bool Form::add_tensor(PyObject* object) {
  const at::Tensor& tensor = THPVariable_Unpack(object);
  if (tensor.layout() != at::kStrided || tensor.is_nested() || has_own_attributes(object) ||
      (tensor.requires_grad() && at::GradMode::is_enabled())) {
    return false;
  }
  // A model may behave differently when two of its arguments are one object.
  const int64_t place = std::ranges::find(tensors, object) - tensors.begin();
  if (place == std::ssize(tensors)) tensors.push_back(object);
  key.append({place, static_cast<int64_t>(tensor.scalar_type()), tensor.dim(),
              static_cast<int64_t>(tensor.device().type()), tensor.device().index(),
              reinterpret_cast<intptr_t>(Py_TYPE(object))});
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

void bind_form(py::module_& module) {
  module.def("form_of", [](const py::tuple& args, const py::dict& kwargs) {
    Form form;
    if (!form.read(args.ptr(), kwargs.ptr())) form.key.clear();
    return py::make_tuple(std::vector(form.key.begin(), form.key.end()),
                          std::vector<py::handle>(form.tensors.begin(), form.tensors.end()));
  });
  module.def("is_bare_tuple",
             [](const py::type& kind) { return is_bare_tuple(type_object(kind)); });
  module.def("is_bare_dataclass",
             [](const py::type& kind) { return is_bare_dataclass(type_object(kind)); });
}

}  // namespace glow::python
