// FastCall, the base of a lowered module, which repeats the last form of call without Python.
#pragma once

#include <pybind11/pybind11.h>

namespace glow::python {

void bind_shortcut(pybind11::module_& module);

}  // namespace glow::python
