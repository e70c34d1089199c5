#include "python/bindings/method.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "python/bindings/gil.h"
#include "python/bindings/settings.h"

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

}  // namespace

Method::Method(const std::shared_ptr<jit::Graph>& graph, std::optional<c10::FunctionSchema> schema,
               const std::optional<jit::Module>& module, py::handle settings,
               const std::vector<at::Tensor>& live, std::vector<int64_t> written)
    : program_(fused_copy(graph, module, settings, live)),
      schema_(std::move(schema)),
      self_(object_of(module)),
      written_(std::move(written)),
      returns_plain_tuple_(returns_plain_tuple(*graph)) {
  for (int64_t& place : written_) place += self_ ? 1 : 0;
}

py::object Method::call(const py::args& args, const py::kwargs& kwargs) const {
  if (!schema_) return call_on_tensors(items_of(args));
  return run(jit::createStackForSchema(*schema_, args, kwargs, self_));
}

py::object Method::prepare(const py::args& args, const py::kwargs& kwargs) const {
  return run(jit::createStackForSchema(schema_.value(), args, kwargs, self_), true);
}

py::object Method::call_on_tensors(Arguments args) const {
  c10::SmallVector<IValue, 8> inputs;
  if (self_) inputs.push_back(*self_);
  for (size_t i = 0; i < args.size(); ++i) {
    PyObject* argument = args[i];
    TORCH_CHECK_TYPE(THPVariable_Check(argument), "argument ", i, " is not a tensor");
    inputs.emplace_back(THPVariable_Unpack(argument));
  }
  return run({inputs.data(), inputs.size()});
}

py::object Method::run(std::span<const IValue> inputs, bool dry) const {
  IValue result;
  without_gil(
      [&] { result = dry ? program_.run(inputs, true) : program_.run_or_undo(inputs, written_); });
  return object_from(std::move(result));
}

// PyTorch would work out the type of every tensor in a tuple, to learn whether it has names.
py::object Method::object_from(IValue result) const {
  if (!returns_plain_tuple_ || !result.isTuple()) return to_python(std::move(result));
  const auto& items = result.toTupleRef().elements();
  py::tuple tuple(items.size());
  for (size_t i = 0; i < items.size(); ++i)
    PyTuple_SET_ITEM(tuple.ptr(), i, to_python(items[i]).release().ptr());
  return tuple;
}

void bind_methods(py::module_& module) {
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
}

}  // namespace glow::python
