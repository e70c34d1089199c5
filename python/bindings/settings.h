#pragma once

#include <torch/csrc/utils/pybind.h>

#include "torch_glow/runtime/settings.h"

namespace glow::python {

// From an object with an attribute for each setting.
inline Settings settings_from(pybind11::handle object) {
  Settings settings;
#define GLOW_READ(type, name, ...) settings.name = object.attr(#name).cast<type>();
  GLOW_SETTINGS(GLOW_READ)
#undef GLOW_READ
  return settings;
}

inline pybind11::dict to_dict(const Settings& settings) {
  pybind11::dict values;
#define GLOW_WRITE(type, name, ...) values[#name] = settings.name;
  GLOW_SETTINGS(GLOW_WRITE)
#undef GLOW_WRITE
  return values;
}

}  // namespace glow::python
