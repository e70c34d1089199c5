#include "python/bindings/fx.h"

#include <ATen/core/grad_mode.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Layout.h>
#include <torch/csrc/MemoryFormat.h>
#include <torch/csrc/autograd/python_variable.h>

#include "fusion/fx/body.h"
#include "fusion/group.h"
#include "fusion/masks.h"
#include "python/bindings/builtin.h"
#include "python/bindings/gil.h"

namespace glow::python {
namespace {

namespace py = pybind11;
namespace fx = fusion::fx;
using c10::IValue;

IValue value_from(py::handle object) {
  PyObject* raw = object.ptr();
  if (THPVariable_Check(raw)) return THPVariable_Unpack(raw);
  if (object.is_none()) return {};
  if (PyBool_Check(raw)) return raw == Py_True;
  if (PyLong_Check(raw)) return object.cast<int64_t>();
  if (PyFloat_Check(raw)) return object.cast<double>();
  if (PyUnicode_Check(raw)) return object.cast<std::string>();
  if (THPDtype_Check(raw)) return reinterpret_cast<THPDtype*>(raw)->scalar_type;
  if (THPLayout_Check(raw)) return reinterpret_cast<THPLayout*>(raw)->layout;
  if (THPMemoryFormat_Check(raw)) return reinterpret_cast<THPMemoryFormat*>(raw)->memory_format;
  TORCH_CHECK_TYPE(THPDevice_Check(raw), "a group cannot take a ", Py_TYPE(raw)->tp_name);
  return reinterpret_cast<THPDevice*>(raw)->device;
}

py::object object_from(const IValue& value) {
  if (value.isTensor()) return py::cast(value.toTensor());
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isInt()) return py::int_(value.toInt());
  return value.isDouble() ? py::object(py::float_(value.toDouble())) : py::none();
}

// A list is a list, and a tuple holds the number of one of the group's values.
aten::Argument argument_from(py::handle object) {
  if (py::isinstance<py::tuple>(object)) return {aten::Tensor{object[py::int_(0)].cast<int32_t>()}};
  if (!py::isinstance<py::list>(object)) return fusion::plain_argument(value_from(object));
  std::vector<aten::Argument> items;
  for (const py::handle item : object) items.push_back(argument_from(item));
  return {std::move(items)};
}

fx::Node node_from(py::handle described) {
  const auto string = [&](const char* name) { return described.attr(name).cast<std::string>(); };
  fx::Node node{string("op"),     string("overload"), {}, {}, string("kind"),
                string("source"), string("module")};
  for (const auto& [name, value] : described.attr("arguments").cast<py::dict>()) {
    node.names.push_back(name.cast<std::string>());
    node.arguments.push_back(argument_from(value));
  }
  return node;
}

fx::Overrides overrides_from(const py::dict& values) {
  fx::Overrides overrides;
  bool are_all = true;
#define GLOW_READ(type, name, initial, keyed)     \
  overrides.chosen.name = values.contains(#name); \
  are_all &= overrides.chosen.name;               \
  if (overrides.chosen.name) overrides.values.name = values[#name].cast<type>();
  GLOW_SETTINGS(GLOW_READ)
#undef GLOW_READ
  if (are_all) overrides.pinned = std::make_shared<const Settings>(overrides.values);
  return overrides;
}

// The function is borrowed from the FxGroup, which lasts as long as any call.
class PythonFallback final : public fusion::Fallback {
 public:
  PythonFallback(py::handle function, fusion::Refusal refusal)
      : function_(function), refusal_(std::move(refusal)) {}

  void run(fusion::Inputs inputs, fusion::Outputs& outputs) const override {
    const py::gil_scoped_acquire gil;
    py::list arguments;
    for (const IValue* input : inputs) arguments.append(object_from(*input));
    for (const py::handle output : function_(refusal_.node, refusal_.reason, arguments))
      outputs.push_back(output.is_none() ? at::Tensor() : output.cast<at::Tensor>());
  }

 private:
  py::handle function_;
  fusion::Refusal refusal_;
};

class PythonBody final : public fx::PartBody {
 public:
  PythonBody(fx::Part part, py::handle fallback)
      : PartBody(std::move(part)), fallback_(fallback), original_(fallback, {}) {}

  const fusion::Fallback& original() const override { return original_; }

  std::shared_ptr<const fusion::Fallback> pieces_around(
      const fusion::Refusal& refusal, const SharedSettings& /*settings*/) const override {
    return std::make_shared<PythonFallback>(fallback_, refusal);
  }

 private:
  py::handle fallback_;
  PythonFallback original_;
};

class FxGroup {
 public:
  FxGroup(const std::vector<at::Tensor>& frozen, const std::vector<bool>& are_live,
          std::optional<size_t> owner, const py::list& nodes, std::vector<int32_t> outputs,
          const py::dict& overrides, py::function fallback, int64_t uses)
      : fallback_(std::move(fallback)), input_count_(are_live.size()) {
    fx::Part part{.outputs = std::move(outputs), .overrides = overrides_from(overrides)};
    fusion::Sources& sources = part.sources;
    for (const at::Tensor& tensor : frozen) {
      sources.frozen.push_back({.kind = fusion::Source::Kind::Constant,
                                .binding = Binding::Frozen,
                                .constant = tensor,
                                .is_number = true});
      sources.frozen_numbers += fusion::is_number(tensor, true);
    }
    for (const bool is_live : are_live)
      sources.varying.push_back({.binding = is_live ? Binding::Live : Binding::Activation});
    if (owner) sources.varying.at(*owner).is_owner = true;
    for (const py::handle node : nodes) part.nodes.push_back(node_from(node));
    auto body = std::make_unique<PythonBody>(std::move(part), fallback_);
    body->uses = uses;
    group_ = std::make_shared<fusion::Group>(std::move(body));
  }

  py::list run(Arguments arguments) const {
    TORCH_CHECK_TYPE(arguments.size() == input_count_, "the group takes ", input_count_,
                     " arguments, not ", arguments.size());
    c10::SmallVector<IValue, 16> values;
    values.reserve(input_count_);
    c10::SmallVector<const IValue*, 16> inputs;
    for (PyObject* argument : arguments)
      inputs.push_back(&values.emplace_back(value_from(argument)));
    fusion::Outputs outputs;
    without_gil([&] { group_->run({inputs.data(), inputs.size()}, outputs); });
    py::list results(outputs.size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      PyList_SET_ITEM(results.ptr(), i,
                      returned(THPVariable_Wrap(std::move(outputs[i]))).release().ptr());
    }
    return results;
  }

 private:
  py::function fallback_;
  size_t input_count_;
  std::shared_ptr<fusion::Group> group_;
};

// A graph that is one group. It numbers its inputs, and after them the group's outputs.
struct OnlyGroup {
  py::object operator()(Arguments inputs) const {
    TORCH_CHECK_TYPE(inputs.size() == input_count, "the graph takes ", input_count, " arguments");
    c10::SmallVector<PyObject*, 16> chosen;
    for (const size_t place : operands) chosen.push_back(inputs[place]);
    const py::list outputs = group->run({chosen.data(), chosen.size()});
    py::tuple tuple(results.size());
    for (size_t i = 0; i < results.size(); ++i) {
      const size_t place = results[i];
      PyObject* result =
          place < input_count ? inputs[place] : items_of(outputs)[place - input_count];
      PyTuple_SET_ITEM(tuple.ptr(), i, Py_NewRef(result));
    }
    return tuple;
  }

  std::shared_ptr<const FxGroup> group;
  size_t input_count;
  std::vector<size_t> operands, results;
};

// A function that takes its inputs in a list.
struct Boxed {
  py::object operator()(Arguments inputs) const {
    const py::list list(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) PyList_SET_ITEM(list.ptr(), i, Py_NewRef(inputs[i]));
    return returned(PyObject_CallOneArg(function.ptr(), list.ptr()));
  }

  py::object function;
};

// A graph of ATen operators has autocast's casts in it already.
template <typename Function>
py::object entry_of(Function function, bool keeps_grad_mode) {
  return builtin([function = std::move(function), keeps_grad_mode](Arguments inputs) {
    const at::AutoGradMode gradients(keeps_grad_mode && at::GradMode::is_enabled());
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    return function(inputs);
  });
}

// The operators that PyTorch runs between the groups of one graph.
struct FxLeftovers {
  explicit FxLeftovers(const std::vector<std::array<std::string, 4>>& described) {
    for (const auto& [kind, reason, source, module] : described)
      nodes.push_back({kind, reason, source, module});
  }

  void report() const {
    if (Report::active) Report::active->add(nodes);
  }

  std::vector<Leftover> nodes;
};

}  // namespace

void bind_fx(py::module_& module) {
  py::class_<FxGroup, std::shared_ptr<FxGroup>>(module, "FxGroup")
      .def(
          py::init<const std::vector<at::Tensor>&, const std::vector<bool>&, std::optional<size_t>,
                   const py::list&, std::vector<int32_t>, const py::dict&, py::function, int64_t>())
      .def("run", torch::wrap_pybind_function([](const FxGroup& group, const py::args& arguments) {
             return group.run(items_of(arguments));
           }));
  py::class_<FxLeftovers>(module, "FxLeftovers")
      .def(py::init<const std::vector<std::array<std::string, 4>>&>())
      .def("report", &FxLeftovers::report);
  module.def("group_entry", [](std::shared_ptr<FxGroup> group, size_t input_count,
                               std::vector<size_t> operands, std::vector<size_t> results,
                               bool keeps_grad_mode) {
    return entry_of(
        OnlyGroup{std::move(group), input_count, std::move(operands), std::move(results)},
        keeps_grad_mode);
  });
  module.def("boxed_entry", [](py::object function, bool keeps_grad_mode) {
    return entry_of(Boxed{std::move(function)}, keeps_grad_mode);
  });
  module.def("draw_mask", torch::wrap_pybind_function_no_gil(fusion::draw_mask));
  module.def("has_dtype", [](at::ScalarType type) { return fusion::dtype_of(type).has_value(); });
  module.def("blocklist", [] {
    const SharedSettings settings = current_settings();
    return settings->blocklist.empty() ? py::tuple() : py::tuple(py::cast(settings->blocklist));
  });
}

}  // namespace glow::python
