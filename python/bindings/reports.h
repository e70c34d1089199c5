#pragma once

#include <torch/csrc/utils/pybind.h>

namespace glow::python {

// Reports and profiles cross to Python as JSON, and come back as that to be rendered.
void bind_reports(pybind11::module_& module);

}  // namespace glow::python
