// What a TorchScript method changes of its module, as its graph tells.
#pragma once

#include <pybind11/pybind11.h>

namespace glow::python {

void bind_state(pybind11::module_& module);

}  // namespace glow::python
