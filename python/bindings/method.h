// The native side of a lowered module: from Python arguments to a program and back.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace glow::python {

// Adds the classes Method and FastCall.
void bind_methods(pybind11::module_& module);

}  // namespace glow::python
