#pragma once

#include <torch/csrc/utils/pybind.h>

namespace glow::python {

// FxGroup, and the rest of what the package's FX front end calls.
void bind_fx(pybind11::module_& module);

}  // namespace glow::python
