#include "python/bindings/watchers.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/frontend/tracer.h>

namespace glow::python {
namespace {

namespace py = pybind11;

thread_local const py::function* item_watcher = nullptr;
thread_local const py::function* call_watcher = nullptr;
thread_local const at::RecordFunction* outermost = nullptr;

py::object watching(at::RecordFunctionCallback callback, const py::function*& current,
                    const py::function& watcher, const py::function& action) {
  const at::RecordFunctionGuard enabled;
  const at::CallbackHandle handle =
      at::addThreadLocalCallback(callback.scopes({at::RecordScope::FUNCTION}));
  const py::function* outer = std::exchange(current, &watcher);
  const auto undo = c10::make_scope_exit([&] {
    current = outer;
    at::removeCallback(handle);
  });
  return action();
}

std::unique_ptr<at::ObserverContext> on_item(const at::RecordFunction& call) {
  if (std::string_view(call.name()) == "aten::item" && item_watcher &&
      torch::jit::tracer::isTracing()) {
    const py::gil_scoped_acquire gil;
    (*item_watcher)(call.inputs()[0].toTensor());
  }
  return nullptr;
}

std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& call) {
  if (!outermost && call.operator_name()) outermost = &call;
  return nullptr;
}

void on_end(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
  if (outermost != &call) return;
  if (call_watcher && std::uncaught_exceptions() == 0) {
    const py::gil_scoped_acquire gil;
    (*call_watcher)(call.name());
  }
  outermost = nullptr;
}

}  // namespace

void bind_watchers(py::module_& module) {
  // Calls `action`, and `watcher` with each tensor that becomes a number while the tracer looks on.
  // torch.tensor([x.size(0)]) turns dispatch modes off while it reads its list.
  module.def("watch_items", [](const py::function& watcher, const py::function& action) {
    return watching(at::RecordFunctionCallback(on_item).needsInputs(true), item_watcher, watcher,
                    action);
  });
  // Calls `action`, and `watcher` with the name of each operator that ends and that no other
  // operator called. Dispatch modes see only what a composite operator is made of.
  module.def("watch_calls", [](const py::function& watcher, const py::function& action) {
    return watching(at::RecordFunctionCallback(on_start, on_end), call_watcher, watcher, action);
  });
}

}  // namespace glow::python
