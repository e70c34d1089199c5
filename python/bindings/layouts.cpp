#include "python/bindings/layouts.h"

#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include <bit>

namespace glow::python {
namespace {

namespace py = pybind11;

// A call that was forgotten is only checked again.
constexpr size_t kMaxKeys = 4096;

bool append_tensor(const at::Tensor& tensor, fusion::Key& key) {
  if (tensor.layout() != at::kStrided || tensor.is_nested()) return false;
  key.append({static_cast<int64_t>(tensor.scalar_type()),
              static_cast<int64_t>(tensor.device().type()), tensor.device().index(), tensor.dim()});
  key.append(tensor.sizes().begin(), tensor.sizes().end());
  key.append(tensor.strides().begin(), tensor.strides().end());
  return true;
}

bool describe(Arguments arguments, fusion::Key& key) {
  return std::ranges::all_of(arguments, [&](PyObject* argument) {
    return THPVariable_CheckExact(argument) ? append_tensor(THPVariable_Unpack(argument), key)
                                            : append_plain(argument, key);
  });
}

}  // namespace

bool append_plain(PyObject* argument, fusion::Key& key) {
  key.push_back(std::bit_cast<intptr_t>(Py_TYPE(argument)));
  if (PyLong_CheckExact(argument) || PyBool_Check(argument)) {
    int overflow = 0;
    key.push_back(PyLong_AsLongLongAndOverflow(argument, &overflow));
    return overflow == 0;
  }
  if (PyFloat_CheckExact(argument)) {
    key.push_back(std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(argument)));
  } else if (PyUnicode_CheckExact(argument)) {
    key.push_back(PyUnicode_GET_LENGTH(argument));
    for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(argument); ++i)
      key.push_back(PyUnicode_READ_CHAR(argument, i));
  } else if (THPDtype_Check(argument)) {
    key.push_back(static_cast<int64_t>(reinterpret_cast<THPDtype*>(argument)->scalar_type));
  } else if (THPDevice_Check(argument)) {
    const c10::Device device = reinterpret_cast<THPDevice*>(argument)->device;
    key.append({static_cast<int64_t>(device.type()), device.index()});
  } else {
    return argument == Py_None;
  }
  return true;
}

void Layouts::add(Arguments arguments) {
  fusion::Key key;
  if (!describe(arguments, key)) return;
  if (keys_.size() == kMaxKeys) keys_.clear();
  keys_.insert(std::move(key));
}

bool Layouts::contains(Arguments arguments) const {
  fusion::Key key;
  if (!describe(arguments, key)) return false;
  // Comparing is several times as fast as hashing.
  return keys_.size() == 1 ? *keys_.begin() == key : keys_.contains(key);
}

void bind_layouts(py::module_& module) {
  py::class_<Layouts, std::shared_ptr<Layouts>>(module, "Layouts")
      .def(py::init<>())
      .def("add", [](Layouts& layouts, const py::list& call) { layouts.add(items_of(call)); })
      .def("__contains__", [](const Layouts& layouts, const py::list& call) {
        return layouts.contains(items_of(call));
      });
}

}  // namespace glow::python
