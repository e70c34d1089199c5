#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <memory>
#include <span>

namespace glow::python {

// Borrowed from the caller.
using Arguments = std::span<PyObject* const>;

// Of a list or a tuple.
inline Arguments items_of(pybind11::handle sequence) {
  return {PySequence_Fast_ITEMS(sequence.ptr()),
          static_cast<size_t>(PySequence_Fast_GET_SIZE(sequence.ptr()))};
}

// Takes over what a function of Python's returned, which is null if it raised.
inline pybind11::object returned(PyObject* result) {
  if (result == nullptr) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

inline pybind11::object call_with(pybind11::handle function, Arguments arguments) {
  return returned(PyObject_Vectorcall(function.ptr(), arguments.data(), arguments.size(), nullptr));
}

// A Python function of positional arguments, which costs 0.2 us less than one of pybind11's. The
// collector does not see what `function` holds.
template <typename Function>
pybind11::object builtin(Function function) {
  static constexpr auto kCall =
      +[](PyObject* self, PyObject* const* first, Py_ssize_t count) -> PyObject* {
    HANDLE_TH_ERRORS
    const auto& held = *static_cast<const Function*>(PyCapsule_GetPointer(self, nullptr));
    return held(Arguments(first, count)).release().ptr();
    END_HANDLE_TH_ERRORS
  };
  static PyMethodDef definition{"glow_call",
                                reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(kCall)),
                                METH_FASTCALL};
  const pybind11::capsule self(new Function(std::move(function)),
                               [](void* held) { delete static_cast<Function*>(held); });
  return returned(PyCFunction_New(&definition, self.ptr()));
}

}  // namespace glow::python
