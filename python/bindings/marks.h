// Tells afterwards which tensors have been written, or moved to other memory.
#pragma once

#include <pybind11/pybind11.h>

namespace glow::python {

void bind_marks(pybind11::module_& module);

}  // namespace glow::python
