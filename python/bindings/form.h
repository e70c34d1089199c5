#pragma once

#include <limits>

#include "fusion/operands.h"
#include "python/bindings/builtin.h"

namespace glow::python {

// A call's arguments taken apart, if they are plain tensors and values in tuples, lists, dicts and
// dataclasses. Calls with equal keys differ only in their tensors' elements, sizes and strides.
class Form {
 public:
  // False for other arguments, for a tensor that needs a gradient or has attributes, and for a key
  // over this length.
  bool read(PyObject* args, PyObject* kwargs, size_t longest = std::numeric_limits<size_t>::max());

  fusion::Key key;
  c10::SmallVector<PyObject*, 16> tensors;  // Borrowed, each once, in the order of `split`.

 private:
  bool add(PyObject* value);
  bool add_tensor(PyObject* object);
  bool add_container(PyObject* container);

  size_t longest_ = 0;
  c10::SmallVector<PyObject*, 8> containers_;
};

void bind_form(pybind11::module_& module);

}  // namespace glow::python
