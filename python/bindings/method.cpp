#include "python/bindings/method.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "fusion/script/program.h"
#include "python/bindings/form.h"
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
  return returned(THPVariable_Wrap(std::move(value).toTensor()));
}

bool returns_plain_tuple(const jit::Graph& graph) {
  const auto type = graph.outputs()[0]->type()->cast<c10::TupleType>();
  return type && !type->name();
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
         const std::vector<at::Tensor>& live, std::vector<int64_t> written)
      : program_(fused_copy(graph, module, settings, live)),
        schema_(std::move(schema)),
        self_(object_of(module)),
        written_(std::move(written)),
        returns_plain_tuple_(returns_plain_tuple(*graph)) {
    for (int64_t& place : written_) place += self_ ? 1 : 0;
  }

  // Arguments as the schema has them.
  py::object call(const py::args& args, const py::kwargs& kwargs) const {
    if (!schema_) return call_on_tensors(items_of(args));
    const jit::Stack stack = jit::createStackForSchema(*schema_, args, kwargs, self_);
    return run(stack);
  }

  py::object prepare(const py::args& args, const py::kwargs& kwargs) const {
    return run(jit::createStackForSchema(schema_.value(), args, kwargs, self_), true);
  }

  py::object call_on_tensors(Arguments args) const {
    const auto inputs = inputs_from(args);
    return run({inputs.data(), inputs.size()});
  }

 private:
  c10::SmallVector<IValue, 8> inputs_from(Arguments args) const {
    c10::SmallVector<IValue, 8> inputs;
    if (self_) inputs.push_back(*self_);
    for (size_t i = 0; i < args.size(); ++i) {
      PyObject* argument = args[i];
      TORCH_CHECK_TYPE(THPVariable_Check(argument), "argument ", i, " is not a tensor");
      inputs.emplace_back(THPVariable_Unpack(argument));
    }
    return inputs;
  }

  py::object run(std::span<const IValue> inputs, bool dry = false) const {
    IValue result;
    without_gil([&] {
      result = dry ? program_.run(inputs, true) : program_.run_or_undo(inputs, written_);
    });
    return object_from(std::move(result));
  }

  // PyTorch would work out the type of every tensor in a tuple, to learn whether it has names.
  py::object object_from(IValue result) const {
    if (!returns_plain_tuple_ || !result.isTuple()) return to_python(std::move(result));
    const auto& items = result.toTupleRef().elements();
    py::tuple tuple(items.size());
    for (size_t i = 0; i < items.size(); ++i)
      PyTuple_SET_ITEM(tuple.ptr(), i, to_python(items[i]).release().ptr());
    return tuple;
  }

  fusion::Program program_;
  std::optional<c10::FunctionSchema> schema_;
  std::optional<IValue> self_;
  std::vector<int64_t> written_;  // Inputs that a failed call puts back.
  bool returns_plain_tuple_;
};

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
      .def(py::init<const std::shared_ptr<jit::Graph>&, std::optional<c10::FunctionSchema>,
                    const std::optional<jit::Module>&, py::handle, const std::vector<at::Tensor>&,
                    std::vector<int64_t>>(),
           py::arg("graph"), py::arg("schema"), py::arg("module"), py::arg("settings"),
           py::arg("live"), py::arg("written") = std::vector<int64_t>())
      .def("prepare", torch::wrap_pybind_function(
                          [](const Method& method, const py::args& args, const py::kwargs& kwargs) {
                            return method.prepare(args, kwargs);
                          }))
      .def("__call__", torch::wrap_pybind_function(
                           [](const Method& method, const py::args& args,
                              const py::kwargs& kwargs) { return method.call(args, kwargs); }));

  module.def("fused_copy",
             [](const std::shared_ptr<jit::Graph>& graph, const std::optional<jit::Module>& owner,
                py::handle settings, const std::vector<at::Tensor>& live) {
               return fused_copy(graph, owner, settings, live).graph;
             });

  const py::object type = make_fast_call_type();
  module.attr("FastCall") = type;
  module.def("form_of", [](const py::tuple& args, const py::dict& kwargs) {
    Form form;
    if (!form.read(args.ptr(), kwargs.ptr())) form.key.clear();
    return py::make_tuple(std::vector(form.key.begin(), form.key.end()),
                          std::vector<py::handle>(form.tensors.begin(), form.tensors.end()));
  });
  module.def("set_shortcut", [type](py::handle target, py::handle described,
                                    const std::vector<int64_t>& form, std::vector<py::dict> hooks) {
    TORCH_CHECK_TYPE(py::isinstance(target, type), "only a FastCall can have a shortcut");
    reinterpret_cast<FastCall*>(target.ptr())->shortcut = std::make_shared<const Shortcut>(
        described, fusion::Key(form.begin(), form.end()), std::move(hooks));
  });
}

}  // namespace glow::python
