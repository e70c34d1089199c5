#pragma once

#include <torch/csrc/utils/pybind.h>

#include <unordered_set>

#include "fusion/operands.h"
#include "python/bindings/builtin.h"

namespace glow::python {

// The kinds of call that Python has checked: by the tensors' dtypes, devices, sizes and strides,
// and by the other arguments' values. The GIL protects it.
class Layouts {
 public:
  // It leaves out a call with an argument that is neither a plain tensor nor a plain value.
  void add(Arguments arguments);
  bool contains(Arguments arguments) const;

 private:
  std::unordered_set<fusion::Key, fusion::KeyHash> keys_;
};

// False unless it is a number, a string, a dtype, a device or None. What it appends starts with its
// type's address.
bool append_plain(PyObject* argument, fusion::Key& key);

void bind_layouts(pybind11::module_& module);

}  // namespace glow::python
