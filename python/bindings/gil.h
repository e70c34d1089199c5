#pragma once

#include <Python.h>

#include <exception>
#include <functional>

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

// A thread that compiles may need the GIL, to copy or free a tensor that Python knows.
inline void lend_gil(const std::function<void()>& wait) {
  if (!Py_IsInitialized() || !PyGILState_Check()) return wait();
  PyThreadState* thread = PyEval_SaveThread();
  wait();
  PyEval_RestoreThread(thread);
}

}  // namespace glow::python
