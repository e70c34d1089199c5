#pragma once

#include <torch/csrc/utils/pybind.h>

#include <functional>

namespace glow::python {

// Takes a tuple of arguments.
using Entry = std::function<pybind11::object(pybind11::handle)>;

// What runs an FxGroup, for as long as the caller holds it. Empty for any other object.
Entry entry_of_group(pybind11::handle object);

// FxGroup, and the rest of what the package's FX front end calls.
void bind_fx(pybind11::module_& module);

}  // namespace glow::python
