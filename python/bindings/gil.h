#pragma once

#include <Python.h>

#include <exception>

namespace glow::python {

// Taking the GIL back ends a daemon thread when Python is exiting, by an unwinding that must not
// start in a destructor.
template <typename Action>
void without_gil(Action&& action) {
  std::exception_ptr failure;
  PyThreadState* thread = PyEval_SaveThread();
  try {
    action();
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  PyEval_RestoreThread(thread);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace glow::python
