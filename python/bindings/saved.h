// Lets the package make and read lowered ScriptModules.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace glow::python {

void bind_saved(pybind11::module_& module);

}  // namespace glow::python
