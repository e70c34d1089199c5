#include "fusion/inspect/excerpt.h"

#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/frontend/error_report.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include "fusion/saved/graphs.h"
#include "fusion/script/effects.h"
#include "fusion/script/program.h"
#include "fusion/translation.h"
#include "torch_glow/ir/error.h"
#include "torch_glow/report/files.h"

namespace glow::fusion {
namespace {

using ArgumentList = std::vector<aten::Argument>;

const c10::FunctionSchema& schema_of(const Tape::Call& call) {
  const std::shared_ptr<jit::Operator> found = jit::findOperatorFor({call.op, call.overload});
  decline_unless(found != nullptr, "TorchScript does not know ", call.op);
  return found->schema();
}

// Tensors that shared memory still do, and keep their strides.
class TensorCopier {
 public:
  IValue operator()(const IValue& value) {
    if (!value.isTensor()) return value;
    const at::Tensor& tensor = value.toTensor();
    if (tensor.is_quantized()) return tensor.clone();
    at::Tensor& bytes = storages_[tensor.storage().unsafeGetStorageImpl()];
    if (!bytes.defined()) bytes = tensor.new_empty({0}, at::kByte).set_(tensor.storage()).clone();
    return tensor.new_empty({0}).set_(bytes.storage(), tensor.storage_offset(), tensor.sizes(),
                                      tensor.strides());
  }

 private:
  std::unordered_map<const c10::StorageImpl*, at::Tensor> storages_;
};

// Writes a module's `forward`. Activations become its arguments, and weights its attributes.
class ForwardWriter {
 public:
  ForwardWriter(const Tape& tape, jit::Module& module)
      : tape_(tape), module_(module), self_(graph_->addInput("self")->setType(module.type())) {}

  void add(const Tape::Call& call) {
    jit::Value* result = nullptr;
    try {
      result = insert(call, false);
    } catch (const jit::ErrorReport&) {
      result = insert(call, true);
    }
    // Or else its elements would differ from one run to the next.
    if (call.op.find("empty") != std::string::npos) graph_->insert(c10::aten::zero_, {result});
    if (!call.results.empty())
      bind(call.results.size() == 1 ? call.results[0] : aten::Argument{call.results}, result);
  }

  void finish(const Handles& results) {
    std::vector<jit::Value*> values;
    for (const int32_t id : results) values.push_back(tensor(id));
    graph_->registerOutput(graph_->insertNode(graph_->createTuple(values))->output());
    add_method(module_, "forward", graph_);
  }

  std::vector<IValue> arguments;
  bool is_frozen = false;

 private:
  // A number that stands for a tensor stays one if the operator has an overload for that, since a
  // file does not record that a tensor promotes as a number.
  jit::Value* insert(const Tape::Call& call, bool wraps_numbers) {
    wraps_numbers_ = wraps_numbers;
    std::vector<jit::NamedValue> positional, named;
    for (size_t i = 0; const c10::Argument& formal : schema_of(call).arguments()) {
      jit::Value* actual = value(call.arguments.at(i++), formal.type());
      formal.kwarg_only() ? named.emplace_back(formal.name(), actual)
                          : positional.emplace_back(actual);
    }
    return graph_->insert(Symbol::fromQualString(call.op), positional, named);
  }

  jit::Value* value(const aten::Argument& argument, const c10::TypePtr& formal) {
    const auto* optional = formal->castRaw<c10::OptionalType>();
    const c10::TypePtr& type = optional != nullptr ? optional->getElementType() : formal;
    return std::visit(
        Overloaded{[&](aten::None) { return graph_->insertConstant(IValue()); },
                   [&](aten::Tensor handle) {
                     const auto input = tape_.tensors.find(handle.id);
                     if (input == tape_.tensors.end() || !input->second.is_number)
                       return tensor(handle.id);
                     const at::Tensor& held = input->second.value.toTensor();
                     return held.unsafeGetTensorImpl()->is_wrapped_number()
                                ? number(held.item(), *type)
                                : graph_->insertConstant(held.detach());
                   },
                   [&](const aten::Record& record) { return take(tape_.objects.at(record)); },
                   [&](const aten::Device& device) {
                     return graph_->insertConstant(torch_device(device));
                   },
                   [&](const std::string& words) { return graph_->insertConstant(words); },
                   [&](const ArgumentList& items) {
                     const c10::TypePtr item = type->containedType(0);
                     std::vector<jit::Value*> values;
                     for (const aten::Argument& each : items) values.push_back(value(each, item));
                     const bool are_numbers = item->kind() == c10::TypeKind::NumberType;
                     const c10::TypePtr held =
                         are_numbers && !values.empty() ? values[0]->type() : item;
                     return graph_->insertNode(graph_->createList(held, values))->output();
                   },
                   [&](auto plain) { return number(plain, *type); }},
        argument.held);
  }

  jit::Value* number(const at::Scalar& scalar, const c10::Type& type) {
    if (type.kind() == c10::TypeKind::FloatType) return graph_->insertConstant(scalar.toDouble());
    jit::Value* constant = graph_->insertConstant(scalar);
    if (type.kind() != c10::TypeKind::TensorType || !wraps_numbers_) return constant;
    return graph_->insert(c10::prim::NumToTensor, {constant});
  }

  jit::Value* tensor(int32_t id) {
    const auto found = values_.find(id);
    return found != values_.end() ? found->second : values_[id] = take(tape_.tensors.at(id));
  }

  jit::Value* take(const Tape::Input& input) {
    if (!input.value.isTensor() && !input.value.isObject())
      return graph_->insertConstant(input.value);
    const IValue held = input.value.isTensor() ? input.value.toTensor().detach() : input.value;
    if (input.binding == Binding::Activation) {
      arguments.push_back(held);
      return graph_->addInput(text("input", arguments.size() - 1));
    }
    is_frozen |= input.binding == Binding::Frozen;
    const std::string name = text("weight", module_.type()->numAttributes());
    module_.register_attribute(name, held.isTensor() ? c10::TensorType::get() : held.type(), held);
    return graph_->insertGetAttr(self_, name);
  }

  void bind(const aten::Argument& result, jit::Value* value) {
    if (const auto* handle = std::get_if<aten::Tensor>(&result.held)) values_[handle->id] = value;
    const auto* items = std::get_if<ArgumentList>(&result.held);
    if (items == nullptr) return;
    jit::Node* parts = graph_->insertNode(value->type()->kind() == c10::TypeKind::TupleType
                                              ? graph_->createTupleUnpack(value)
                                              : graph_->createListUnpack(value, items->size()));
    for (size_t i = 0; i < items->size(); ++i) bind((*items)[i], parts->outputs().at(i));
  }

  const Tape& tape_;
  jit::Module& module_;
  std::shared_ptr<jit::Graph> graph_ = std::make_shared<jit::Graph>();
  jit::Value* self_;
  std::unordered_map<int32_t, jit::Value*> values_;
  bool wraps_numbers_ = false;
};

}  // namespace

Handles handles_in(std::span<const aten::Argument> arguments) {
  Handles handles;
  for (const aten::Argument& argument : arguments) {
    const auto* tensor = std::get_if<aten::Tensor>(&argument.held);
    if (tensor != nullptr && *tensor != aten::Tensor()) handles.insert(tensor->id);
    if (const auto* items = std::get_if<ArgumentList>(&argument.held))
      handles.merge(handles_in(*items));
  }
  return handles;
}

Handles handles_written_by(const Tape::Call& call) {
  Handles handles;
  for (size_t i = 0; const c10::Argument& formal : schema_of(call).arguments()) {
    if (is_declared_written(formal)) handles.merge(handles_in({&call.arguments.at(i), 1}));
    ++i;
  }
  return handles;
}

Excerpt::Excerpt(const Tape& tape, std::span<const Tape::Call> calls, const Handles& results) {
  jit::Module module(c10::QualifiedName("__torch__.Excerpt"));
  module.register_attribute("training", c10::BoolType::get(), false);
  ForwardWriter writer(tape, module);
  for (const Tape::Call& call : calls) writer.add(call);
  writer.finish(results);
  is_frozen_ = writer.is_frozen;
  inputs_ = std::move(writer.arguments);
  inputs_.insert(inputs_.begin(), module._ivalue());
}

std::vector<IValue> Excerpt::run(const SharedSettings& settings) const {
  TensorCopier copy;
  const auto module = inputs_[0].toObjectRef().copy();
  for (size_t slot = 0; slot < module->slots().size(); ++slot)
    module->setSlot(slot, copy(module->getSlot(slot)));
  std::vector<IValue> inputs{module};
  for (const IValue& input : std::span(inputs_).subspan(1)) inputs.push_back(copy(input));
  const std::shared_ptr<jit::Graph> graph = jit::Module(module).get_method("forward").graph();
  const Program program(
      fused_copy(*graph, is_frozen_ ? std::optional(inputs[0]) : std::nullopt, settings));
  return program.run(inputs, false).toTupleRef().elements().vec();
}

int64_t Excerpt::bytes() const {
  std::set<const c10::StorageImpl*> counted;
  int64_t total = 0;
  const auto count = [&](const IValue& value) {
    if (value.isTensor() &&
        counted.insert(value.toTensor().storage().unsafeGetStorageImpl()).second)
      total += static_cast<int64_t>(value.toTensor().storage().nbytes());
  };
  std::ranges::for_each(inputs_, count);
  for (const IValue& weight : inputs_[0].toObjectRef().slots()) {
    count(weight);
    const auto contents = is_packed(weight) ? unpack(weight) : nullptr;
    for (size_t i = 0; contents && i < contents->fields.size(); ++i)
      count(contents->fields[i].value);
  }
  return total;
}

void Excerpt::save(const std::filesystem::path& module, const std::filesystem::path& inputs) const {
  std::ostringstream archive;
  jit::Module(inputs_[0].toObject()).save(archive);
  write_file(module, archive.view());
  const std::vector<char> arguments =
      jit::pickle_save(c10::ivalue::Tuple::create(std::vector(inputs_.begin() + 1, inputs_.end())));
  write_file(inputs, {arguments.data(), arguments.size()});
}

}  // namespace glow::fusion
