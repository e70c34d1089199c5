#include "python/bindings/saved.h"

#include <ATen/ScalarOps.h>
#include <torch/csrc/jit/python/pybind.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "fusion/saved/assemble.h"
#include "fusion/saved/module.h"
#include "fusion/saved/settings.h"
#include "python/bindings/settings.h"

namespace glow::python {
namespace {

namespace py = pybind11;
namespace jit = torch::jit;
using c10::IValue;

// PyTorch's own function for this needs a symbol that it does not export.
IValue inferred(py::handle value) {
  const py::object guess = py::module_::import("torch._C").attr("_jit_try_infer_type")(value);
  return jit::toIValue(value, guess.attr("type")().cast<c10::TypePtr>());
}

fusion::Record record_from(py::handle fields) {
  fusion::Record record = fusion::new_record();
  for (const auto& [name, value] : fields.cast<py::dict>()) {
    record.insert(name.cast<std::string>(),
                  py::isinstance<py::dict>(value) ? IValue(record_from(value)) : inferred(value));
  }
  return record;
}

std::optional<Settings> optional_settings(py::handle settings) {
  return settings.is_none() ? std::nullopt : std::optional(settings_from(settings));
}

fusion::VariantSource variant_from(py::handle variant) {
  fusion::VariantSource source{.graph = variant.attr("graph").cast<std::shared_ptr<jit::Graph>>(),
                               .settings = optional_settings(variant.attr("settings")),
                               .conditions = record_from(variant.attr("conditions"))};
  if (const auto owner = variant.attr("owner").cast<std::optional<jit::Module>>())
    source.owner = owner->_ivalue();
  for (const py::handle tensor : variant.attr("state"))
    source.state.emplace_back(tensor.cast<at::Tensor>());
  return source;
}

c10::TypePtr common_type(const std::vector<c10::TypePtr>& types) {
  c10::TypePtr common = c10::unshapedType(types.at(0));
  for (const c10::TypePtr& type : types)
    common = c10::unifyTypes(common, c10::unshapedType(type)).value_or(c10::AnyType::get());
  return common;
}

// Its type is one that all its `values` have.
c10::Argument parameter_from(py::handle parameter) {
  std::vector<c10::TypePtr> types;
  for (const py::handle value : parameter.attr("values")) types.push_back(inferred(value).type());
  std::optional<IValue> initial;
  for (const py::handle value : parameter.attr("default")) {
    initial = inferred(value);
    types.push_back(initial->type());
  }
  c10::TypePtr type = common_type(types);
  // The variants can tell better than TorchScript why they take nothing but None.
  if (type->kind() == c10::TypeKind::NoneType) type = c10::AnyType::get();
  return {parameter.attr("name").cast<std::string>(), type, std::nullopt, initial};
}

fusion::MethodSource method_from(const std::string& name, py::handle method) {
  fusion::MethodSource source{.name = name, .examples = record_from(method.attr("examples"))};
  std::vector<c10::TypePtr> results;
  for (const py::handle variant : method.attr("variants")) {
    source.variants.push_back(variant_from(variant));
    results.push_back(source.variants.back().graph->outputs().at(0)->type());
  }
  source.result = common_type(results);
  for (const py::handle parameter : method.attr("parameters")) {
    source.parameters.push_back(py::isinstance<c10::Argument>(parameter)
                                    ? parameter.cast<c10::Argument>()
                                    : parameter_from(parameter));
  }
  return source;
}

jit::Module assemble(const py::dict& methods) {
  std::vector<fusion::MethodSource> sources;
  for (const auto& [name, method] : methods)
    sources.push_back(method_from(name.cast<std::string>(), method));
  return fusion::assemble(sources);
}

jit::Value* insert_module(jit::Graph& graph, const jit::Module& module) {
  jit::Node* node = graph.insertNode(graph.create(fusion::kHeldModule));
  return node->ival_(c10::attr::value, module._ivalue())->output()->setType(module.type());
}

// As PyTorch wraps a number that is given for a tensor.
jit::Value* insert_python_number(jit::Graph& graph, py::handle number) {
  return graph.insertConstant(at::native::wrapped_scalar_tensor(inferred(number).toScalar()));
}

}  // namespace

void bind_saved(py::module_& module) {
  module.def("assemble", assemble);
  module.def("is_lowered", fusion::is_lowered);
  module.def("with_settings", [](const jit::Module& lowered, py::handle settings) {
    return fusion::with_settings(lowered, optional_settings(settings));
  });
  module.def("settings_of", [](const jit::Module& lowered, const std::string& method) {
    const std::optional<Settings> settings = fusion::settings_of(lowered, method);
    return settings ? std::optional(to_dict(*settings)) : std::nullopt;
  });
  module.def("saved_settings", [](py::handle settings) {
    return jit::toPyObject(fusion::saved_settings(settings_from(settings)));
  });
  module.def("loaded_settings", torch::wrap_pybind_function([](const py::dict& saved) {
               fusion::Record record = fusion::new_record();
               for (const auto& [name, value] : saved) {
                 // An empty list has no type, and is the default of every setting that is a list.
                 if (!py::isinstance<py::list>(value) || py::len(value) > 0)
                   record.insert(name.cast<std::string>(), inferred(value));
               }
               return to_dict(fusion::usable_settings(fusion::loaded_settings(record)));
             }));
  module.def("insert_module", insert_module);
  module.def("insert_python_number", insert_python_number);
  module.def("clone_types", [](const jit::Module& original) { return original.clone(true); });
}

}  // namespace glow::python
