#pragma once

#include <torch/csrc/utils/pybind.h>

#include <span>
#include <unordered_set>

#include "fusion/operands.h"

namespace glow::python {

// The kinds of call that Python has checked: by the tensors' dtypes, devices, sizes and strides,
// and by the other arguments' values. The GIL protects it.
class Layouts {
 public:
  using Arguments = std::span<PyObject* const>;

  // It leaves out a call with an argument that is no plain tensor, number, string or None.
  void add(Arguments arguments);
  bool contains(Arguments arguments) const;

 private:
  std::unordered_set<fusion::Key, fusion::KeyHash> keys_;
};

// Of a list or a tuple.
Layouts::Arguments items_of(pybind11::handle sequence);

void bind_layouts(pybind11::module_& module);

}  // namespace glow::python
