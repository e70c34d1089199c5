#include "python/bindings/method.h"

#include <ATen/core/grad_mode.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "fusion/script/program.h"
#include "python/bindings/fx.h"
#include "python/bindings/gil.h"
#include "python/bindings/layouts.h"
#include "python/bindings/settings.h"
#include "torch_glow/runtime/mutex.h"

namespace glow::python {
namespace {

namespace py = pybind11;
namespace jit = torch::jit;
using c10::IValue;

py::object to_python(IValue value) {
  if (!value.isTensor()) return jit::toPyObject(std::move(value));
  PyObject* tensor = THPVariable_Wrap(std::move(value).toTensor());
  if (!tensor) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(tensor);
}

std::optional<IValue> object_of(const std::optional<jit::Module>& module) {
  return module ? std::optional<IValue>(module->_ivalue()) : std::nullopt;
}

fusion::FusedGraph fused_copy(const std::shared_ptr<jit::Graph>& graph,
                              const std::optional<jit::Module>& module, py::handle settings,
                              const std::vector<at::Tensor>& live) {
  return fusion::fused_copy(
      *graph, object_of(module),
      settings.is_none() ? nullptr : std::make_shared<const Settings>(settings_from(settings)),
      live);
}

// A program, with the module that is its first input if it has one.
class Method {
 public:
  Method(const std::shared_ptr<jit::Graph>& graph, std::optional<c10::FunctionSchema> schema,
         const std::optional<jit::Module>& module, py::handle settings,
         const std::vector<at::Tensor>& live)
      : program_(fused_copy(graph, module, settings, live)),
        schema_(std::move(schema)),
        self_(object_of(module)) {}

  // Arguments as the schema has them.
  py::object call(const py::args& args, const py::kwargs& kwargs) const {
    if (!schema_) return call_on_tensors(args);
    const jit::Stack stack = jit::createStackForSchema(*schema_, args, kwargs, self_);
    return run(stack);
  }

  py::object prepare(const py::args& args, const py::kwargs& kwargs) const {
    return run(jit::createStackForSchema(schema_.value(), args, kwargs, self_), true);
  }

  py::object call_on_tensors(py::handle args) const {
    const auto inputs = inputs_from(args);
    return run({inputs.data(), inputs.size()});
  }

  py::object call_if_compiled(const py::args& args) const {
    const auto inputs = inputs_from(args);
    IValue result;
    without_gil([&] { result = program_.run_if_compiled({inputs.data(), inputs.size()}); });
    return to_python(std::move(result));
  }

 private:
  c10::SmallVector<IValue, 8> inputs_from(py::handle args) const {
    c10::SmallVector<IValue, 8> inputs;
    if (self_) inputs.push_back(*self_);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(args.ptr()); ++i) {
      PyObject* argument = PyTuple_GET_ITEM(args.ptr(), i);
      TORCH_CHECK_TYPE(THPVariable_Check(argument), "argument ", i, " is not a tensor");
      inputs.emplace_back(THPVariable_Unpack(argument));
    }
    return inputs;
  }

  py::object run(std::span<const IValue> inputs, bool dry = false) const {
    IValue result;
    without_gil([&] { result = program_.run(inputs, dry); });
    return to_python(std::move(result));
  }

  fusion::Program program_;
  std::optional<c10::FunctionSchema> schema_;
  std::optional<IValue> self_;
};

// The common call: plain tensors of known dtypes and ranks, passed by position.
struct Shortcut {
  struct Input {
    at::ScalarType type;
    int64_t rank;
    c10::Device device;
  };

  bool accepts(PyObject* args) const {
    if (PyTuple_GET_SIZE(args) != std::ssize(inputs)) return false;
    for (const py::dict& table : hooks) {
      if (PyDict_GET_SIZE(table.ptr()) != 0) return false;
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      PyObject* argument = PyTuple_GET_ITEM(args, i);
      if (!THPVariable_CheckExact(argument)) return false;
      const at::Tensor& tensor = THPVariable_Unpack(argument);
      if (tensor.scalar_type() != inputs[i].type || tensor.dim() != inputs[i].rank ||
          tensor.device() != inputs[i].device || tensor.layout() != at::kStrided ||
          tensor.is_nested() || (tensor.requires_grad() && at::GradMode::is_enabled())) {
        return false;
      }
      // A model may behave differently when two of its arguments are one object.
      for (size_t j = 0; j < i; ++j) {
        if (argument == PyTuple_GET_ITEM(args, j)) return false;
      }
    }
    return !jit::tracer::isTracing() && (!layouts || layouts->contains(items_of(args)));
  }

  py::object call(PyObject* args) const {
    if (method) return method->call_on_tensors(args);
    const at::NoGradGuard no_gradients;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    if (group) return group(args);
    PyObject* result = PyObject_Call(function.ptr(), args, nullptr);
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  py::object function;
  std::shared_ptr<const Method> method;    // The function, if it is one.
  Entry group;                             // Or if it is an FxGroup.
  std::shared_ptr<const Layouts> layouts;  // Null if any sizes and strides will do.
  std::vector<Input> inputs;
  std::vector<py::dict> hooks;
  py::object rebuild;  // None, or gives the results the model's structure.
  bool retry;          // After an exception, the general way makes the call again.
};

struct FastCall {
  PyObject ob_base;
  std::shared_ptr<const Shortcut> shortcut;
};

// Null with no exception set if the general way must take the call.
PyObject* try_shortcut(const Shortcut& shortcut, PyObject* args) {
  HANDLE_TH_ERRORS
  py::object result;
  try {
    result = shortcut.call(args);
  } catch (const py::error_already_set& error) {
    // KeyboardInterrupt and SystemExit would not come again.
    if (!shortcut.retry || !error.matches(PyExc_Exception)) throw;
    return nullptr;
  } catch (const std::exception&) {
    if (!shortcut.retry) throw;
    return nullptr;
  }
  return (shortcut.rebuild.is_none() ? result : shortcut.rebuild(result)).release().ptr();
  END_HANDLE_TH_ERRORS
}

PyObject* fast_call(PyObject* self, PyObject* args, PyObject* kwargs) {
  const auto shortcut = reinterpret_cast<FastCall*>(self)->shortcut;
  if (shortcut && (!kwargs || PyDict_GET_SIZE(kwargs) == 0) && shortcut->accepts(args)) {
    PyObject* result = try_shortcut(*shortcut, args);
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
  PyObject* type = PyType_FromSpec(&spec);
  if (!type) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(type);
}

// A thread that compiles may need the GIL, to copy or free a tensor that Python knows.
void lend_gil(const std::function<void()>& wait) {
  if (!Py_IsInitialized() || !PyGILState_Check()) return wait();
  PyThreadState* thread = PyEval_SaveThread();
  wait();
  PyEval_RestoreThread(thread);
}

}  // namespace

void bind_methods(py::module_& module) {
  Mutex::set_lender(lend_gil);
  bind_layouts(module);
  py::class_<Method, std::shared_ptr<Method>>(module, "Method")
      .def(
          py::init<const std::shared_ptr<jit::Graph>&, std::optional<c10::FunctionSchema>,
                   const std::optional<jit::Module>&, py::handle, const std::vector<at::Tensor>&>(),
          py::arg("graph"), py::arg("schema"), py::arg("module"), py::arg("settings"),
          py::arg("live"))
      .def("prepare", torch::wrap_pybind_function(
                          [](const Method& method, const py::args& args, const py::kwargs& kwargs) {
                            return method.prepare(args, kwargs);
                          }))
      .def("call_if_compiled",
           torch::wrap_pybind_function([](const Method& method, const py::args& args) {
             return method.call_if_compiled(args);
           }))
      .def("__call__", torch::wrap_pybind_function(
                           [](const Method& method, const py::args& args,
                              const py::kwargs& kwargs) { return method.call(args, kwargs); }));

  module.def("fused_copy", [](const std::shared_ptr<jit::Graph>& graph, const jit::Module& owner,
                              py::handle settings, const std::vector<at::Tensor>& live) {
    return fused_copy(graph, owner, settings, live).graph;
  });

  const py::object type = make_fast_call_type();
  module.attr("FastCall") = type;
  module.def(
      "set_shortcut", [type](py::handle target, const py::object& function,
                             const std::vector<at::Tensor>& examples, std::vector<py::dict> hooks,
                             py::object rebuild, bool retry, std::shared_ptr<Layouts> layouts) {
        TORCH_CHECK_TYPE(py::isinstance(target, type), "only a FastCall can have a shortcut");
        auto method =
            py::isinstance<Method>(function) ? function.cast<std::shared_ptr<Method>>() : nullptr;
        Shortcut shortcut{function, std::move(method), entry_of_group(function), std::move(layouts),
                          {},       std::move(hooks),  std::move(rebuild),       retry};
        for (const at::Tensor& example : examples) {
          shortcut.inputs.push_back({example.scalar_type(), example.dim(), example.device()});
        }
        reinterpret_cast<FastCall*>(target.ptr())->shortcut =
            std::make_shared<const Shortcut>(std::move(shortcut));
      });
}

}  // namespace glow::python
