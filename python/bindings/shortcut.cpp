#include "python/bindings/shortcut.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/jit/frontend/tracer.h>

#include "python/bindings/form.h"
#include "python/bindings/layouts.h"
#include "python/bindings/method.h"

namespace glow::python {
namespace {

namespace py = pybind11;
namespace jit = torch::jit;

// The package's `Shortcut`, for calls of one form.
struct Shortcut {
  Shortcut(py::handle described, fusion::Key key, std::vector<py::dict> hooks)
      : key(std::move(key)),
        hooks(std::move(hooks)),
        function(described.attr("function")),
        rebuild(described.attr("rebuild")),
        state(described.attr("state")),
        layouts(described.attr("layouts").cast<std::shared_ptr<Layouts>>()),
        retry(described.attr("retry").cast<bool>()) {
    if (py::isinstance<Method>(function)) method = function.cast<std::shared_ptr<Method>>();
  }

  bool accepts(PyObject* args, PyObject* kwargs, Form& form) const {
    return std::ranges::all_of(hooks, &py::dict::empty) && form.read(args, kwargs, key.size()) &&
           form.key == key && !jit::tracer::isTracing() &&
           (!layouts || layouts->contains(items_of(args)));
  }

  py::object call(Arguments tensors) const {
    return method ? method->call_on_tensors(tensors) : call_with(function, tensors);
  }

  fusion::Key key;
  std::vector<py::dict> hooks;
  py::object function, rebuild;
  py::tuple state;
  std::shared_ptr<const Method> method;  // The function, if it is one.
  std::shared_ptr<const Layouts> layouts;
  bool retry;
};

struct FastCall {
  PyObject ob_base;
  std::shared_ptr<const Shortcut> shortcut;
};

// Null with no exception set if the general way must take the call.
PyObject* try_shortcut(const Shortcut& shortcut, Arguments tensors) {
  HANDLE_TH_ERRORS
  py::object result;
  try {
    result = shortcut.call(tensors);
  } catch (const py::error_already_set& error) {
    // KeyboardInterrupt and SystemExit would not come again.
    if (!shortcut.retry || !error.matches(PyExc_Exception)) throw;
    return nullptr;
  } catch (const std::exception&) {
    if (!shortcut.retry) throw;
    return nullptr;
  }
  if (shortcut.rebuild.is_none()) return result.release().ptr();
  return PyObject_CallOneArg(shortcut.rebuild.ptr(), result.ptr());
  END_HANDLE_TH_ERRORS
}

PyObject* fast_call(PyObject* self, PyObject* args, PyObject* kwargs) {
  const auto shortcut = reinterpret_cast<FastCall*>(self)->shortcut;
  if (Form form; shortcut && shortcut->accepts(args, kwargs, form)) {
    const Arguments state = items_of(shortcut->state);
    form.tensors.append(state.begin(), state.end());
    PyObject* result = try_shortcut(*shortcut, {form.tensors.data(), form.tensors.size()});
    if (result || PyErr_Occurred()) return result;
  }
  PyObject* general = PyObject_GetAttrString(self, "_wrapped_call_impl");
  if (!general) return nullptr;
  PyObject* result = PyObject_Call(general, args, kwargs);
  Py_DECREF(general);
  return result;
}

PyObject* new_fast_call(PyTypeObject* type, PyObject* /*args*/, PyObject* /*kwargs*/) {
  PyObject* self = type->tp_alloc(type, 0);
  if (self) std::construct_at(&reinterpret_cast<FastCall*>(self)->shortcut);
  return self;
}

void delete_fast_call(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  std::destroy_at(&reinterpret_cast<FastCall*>(self)->shortcut);
  type->tp_free(self);
  Py_DECREF(type);
}

// A hook may hold its module, and the collector must see that the shortcut holds the hook.
int visit_fast_call(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  const Shortcut* shortcut = reinterpret_cast<FastCall*>(self)->shortcut.get();
  if (shortcut == nullptr) return 0;
  Py_VISIT(shortcut->function.ptr());
  Py_VISIT(shortcut->rebuild.ptr());
  Py_VISIT(shortcut->state.ptr());
  for (const py::dict& table : shortcut->hooks) Py_VISIT(table.ptr());
  return 0;
}

// A base for an nn.Module. Python calls its slot directly, where a method would cost a frame.
py::object make_fast_call_type() {
  static PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(new_fast_call)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(delete_fast_call)},
                                {Py_tp_traverse, reinterpret_cast<void*>(visit_fast_call)},
                                {Py_tp_call, reinterpret_cast<void*>(fast_call)},
                                {0, nullptr}};
  static PyType_Spec spec = {"torch_glow._native.FastCall", sizeof(FastCall), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};
  return returned(PyType_FromSpec(&spec));
}

}  // namespace

void bind_shortcut(pybind11::module_& module) {
  const py::object type = make_fast_call_type();
  module.attr("FastCall") = type;
  module.def("set_shortcut", [type](py::handle target, py::handle described,
                                    const std::vector<int64_t>& form, std::vector<py::dict> hooks) {
    TORCH_CHECK_TYPE(py::isinstance(target, type), "only a FastCall can have a shortcut");
    reinterpret_cast<FastCall*>(target.ptr())->shortcut = std::make_shared<const Shortcut>(
        described, fusion::Key(form.begin(), form.end()), std::move(hooks));
  });
}

}  // namespace glow::python
