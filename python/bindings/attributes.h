// A record of a TorchScript module's attributes, which Python's `vars` does not show.
#pragma once

#include <pybind11/pybind11.h>

namespace glow::python {

void bind_attributes(pybind11::module_& module);

}  // namespace glow::python
