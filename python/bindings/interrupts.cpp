#include "python/bindings/interrupts.h"

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>

#include "torch_glow/runtime/interrupts.h"

namespace glow::python {
namespace {

namespace py = pybind11;

// Beside busy threads, each look waits 5 ms for the GIL.
constexpr std::chrono::milliseconds kTimeBetweenLooks(100);

// A SIGINT has been taken from Python, whose handler has yet to be called.
std::atomic<bool> owes_signal = false;

int call_sigint_handler(void* /*unused*/) {
  owes_signal = false;
  try {
    const py::object handler = py::module_::import("signal").attr("getsignal")(SIGINT);
    const py::handle frame(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    if (PyCallable_Check(handler.ptr())) handler(SIGINT, frame ? frame : py::none());
    return 0;
  } catch (py::error_already_set& error) {
    error.restore();
    return -1;
  }
}

// The handler may do anything, such as call the model, so it waits until our locks are let go.
bool is_interrupted() {
  if (gettid() != getpid()) return false;
  static constinit std::chrono::steady_clock::time_point next_look;
  const auto now = std::chrono::steady_clock::now();
  if (owes_signal || now < next_look || !Py_IsInitialized()) return owes_signal;
  next_look = now + kTimeBetweenLooks;
  const py::gil_scoped_acquire gil;
  if (!PyOS_InterruptOccurred()) return false;
  owes_signal = Py_AddPendingCall(call_sigint_handler, nullptr) == 0;
  if (!owes_signal) PyErr_SetInterrupt();
  return true;
}

}  // namespace

void watch_interrupts() { Interruptible::set_check(is_interrupted); }

}  // namespace glow::python
