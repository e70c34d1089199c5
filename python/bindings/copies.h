// Copies of a model's weights, for its snapshot and for undoing a rehearsal.
#pragma once

#include <pybind11/pybind11.h>

namespace glow::python {

void bind_copies(pybind11::module_& module);

}  // namespace glow::python
