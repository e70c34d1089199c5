#pragma once

#include <torch/csrc/utils/pybind.h>

namespace glow::python {

// Ways for Python to hear of the operators that a thread calls, which a dispatch mode would miss.
void bind_watchers(pybind11::module_& module);

}  // namespace glow::python
