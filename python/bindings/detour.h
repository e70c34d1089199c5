#pragma once

#include <torch/csrc/utils/pybind.h>

namespace glow::python {

// The tests by which a call of one of Dynamo's graphs leaves its shortest way.
void bind_detour(pybind11::module_& module);

}  // namespace glow::python
