#include "fusion/translate.h"

#include <ATen/Context.h>
#include <torch/csrc/jit/ir/alias_analysis.h>

#include "fusion/guard.h"
#include "fusion/pass.h"
#include "fusion/quantized_tensors.h"
#include "torch_glow/ir/error.h"

namespace glow::fusion {
namespace {

// Stands for a tensor of the lowering inside an IValue, so that PyTorch's own list and tuple
// operators can move it about.
struct Placeholder final : c10::TensorImpl {
  Placeholder(aten::Tensor handle, bool is_size)
      : TensorImpl(c10::DispatchKeySet(c10::DispatchKey::CPU), caffe2::TypeMeta::Make<float>(),
                   c10::Device(c10::kCPU)),
        handle(handle),
        is_size(is_size) {}

  aten::Tensor handle;
  bool is_size;  // It is arithmetic on sizes and numbers, which is not counted as tensor work.
};

IValue placeholder(aten::Tensor handle, bool is_size) {
  return at::detail::make_tensor<Placeholder>(handle, is_size);
}

const Placeholder& placeholder_in(const IValue& value) {
  decline_unless(value.isTensor(), "a result is not a tensor");
  return *static_cast<const Placeholder*>(value.unsafeToTensorImpl());
}

c10::ArrayRef<IValue> items_of(const IValue& sequence) {
  return sequence.isList() ? sequence.toListRef() : sequence.toTupleRef().elements().asArrayRef();
}

IValue list_of(const c10::TypePtr& item_type, c10::ArrayRef<IValue> items) {
  c10::impl::GenericList list(item_type);
  for (const IValue& item : items) list.push_back(item);
  return list;
}

using Records = std::unordered_map<const torch::CustomClassHolder*, aten::Record>;

aten::Argument to_argument(const IValue& value, const Records& records = {}) {
  if (is_packed(value)) return {records.at(identity_of(value))};
  if (value.isTensor()) return {placeholder_in(value).handle};
  if (value.isNone()) return {};
  if (value.isBool()) return {value.toBool()};
  if (value.isInt()) return {value.toInt()};
  if (value.isDouble()) return {value.toDouble()};
  if (value.isString()) return {value.toStringRef()};
  if (value.isDevice()) {
    const c10::Device device = value.toDevice();
    return {aten::Device{c10::DeviceTypeName(device.type(), true), device.index()}};
  }
  decline_unless(value.isList() || value.isTuple(), "an argument is a ", value.tagKind());
  std::vector<aten::Argument> items;
  for (const IValue& item : items_of(value)) items.push_back(to_argument(item, records));
  return {std::move(items)};
}

IValue from_argument(const aten::Argument& argument, const c10::TypePtr& type, bool is_size) {
  return std::visit(
      Overloaded{[](aten::None) { return IValue(); },
                 [&](aten::Tensor tensor) { return placeholder(tensor, is_size); },
                 [](const aten::Device& device) {
                   return IValue(c10::Device(c10::Device(device.type).type(),
                                             static_cast<c10::DeviceIndex>(device.index)));
                 },
                 [&](const std::vector<aten::Argument>& arguments) {
                   const c10::TypePtr item_type = type->containedType(0);
                   std::vector<IValue> items;
                   items.reserve(arguments.size());
                   for (const auto& item : arguments) {
                     items.push_back(from_argument(item, item_type, is_size));
                   }
                   return list_of(item_type, items);
                 },
                 [](const aten::Record&) -> IValue { fail("a rule gave a packed object"); },
                 [](const auto& plain) { return IValue(plain); }},
      argument.held);
}

Scalar number_in(const at::Tensor& tensor) {
  const at::Scalar number = tensor.item();
  if (number.isBoolean()) return number.toBool();
  return number.isFloatingPoint() ? Scalar(number.toDouble()) : Scalar(number.toLong());
}

// The tensor, if nothing can ever change it.
std::optional<at::Tensor> frozen_tensor(const jit::Value* value) {
  if (!is_tensor(value) || !value->node()->hasAttribute(kFrozen)) return std::nullopt;
  return value->node()->t(c10::attr::value);
}

class Translator {
 public:
  Translator(const std::shared_ptr<jit::Graph>& graph, c10::Device device, const Settings& settings)
      : graph_(graph),
        is_on_cpu_(device.is_cpu()),
        lowering_({*dtype_of(c10::get_default_dtype_as_scalartype()),
                   std::get<aten::Device>(to_argument(device).held),
                   at::globalContext().qEngine() == at::QEngine::QNNPACK,
                   settings.convert_fused_to_fp16, settings.clip_fp16, shifts_before_rounding}) {}

  void import(std::span<const Source> sources, const Operands& operands, bool frozen) {
    tensors_ = operands.tensors.begin();
    for (const auto& contents : operands.packed) import(*contents, frozen);
    for (size_t i = 0; i < sources.size(); ++i) {
      const bool is_input = sources[i].kind == Source::Kind::Input;
      const Binding binding = frozen     ? Binding::Frozen
                              : is_input ? Binding::Activation
                                         : Binding::Live;
      values_[sources[i].value] = import(*operands.values[i], sources[i], binding);
    }
  }

  void walk(const jit::Node* node) {
    result_.kinds.push_back(node->kind());
    if (node->outputs().size() == 1 && values_.contains(node->output())) return;
    if (node->kind() == c10::prim::Constant) {
      values_[node->output()] = *jit::toIValue(node->output());
      return;
    }
    jit::Stack stack;
    stack.reserve(node->inputs().size());
    for (const jit::Value* input : node->inputs()) stack.push_back(values_.at(input));
    stack = evaluate(node, std::move(stack));
    decline_unless(stack.size() == node->outputs().size(), "it gives ", stack.size(),
                   " values where the graph expects ", node->outputs().size());
    for (size_t i = 0; i < stack.size(); ++i) values_[node->output(i)] = std::move(stack[i]);
  }

  Translation finish() {
    std::vector<aten::Tensor> results;
    for (const jit::Value* output : graph_->outputs()) {
      const Placeholder& result = placeholder_in(values_.at(output));
      if (result.is_size && !is_on_cpu_)
        result_.sizes.push_back({results.size(), known_number(result.handle)});
      results.push_back(result.handle);
    }
    results.insert(results.end(), verdicts_.begin(), verdicts_.end());
    result_.lowered = lowering_.finish(results);
    return std::move(result_);
  }

 private:
  // These visit tensors in the order in which Operands lists them.
  aten::Tensor next_input(Binding binding) {
    const at::Tensor& tensor = **tensors_++;
    return lowering_.input(next_input_++, {*dtype_of(tensor.scalar_type()), tensor.sizes().vec()},
                           tensor.strides().vec(), binding);
  }

  void import(const Unpacked& contents, bool frozen) {
    aten::Call record;
    for (const auto& [name, value, is_live] : contents.fields) {
      record.names.push_back(name);
      if (value.isTensor()) {
        decline_unless(!value.toTensor().is_neg(), "a bias is lazily negated");
        record.arguments.push_back(
            {next_input(is_live && !frozen ? Binding::Live : Binding::Frozen)});
      } else {
        record.arguments.push_back(to_argument(value, records_));
      }
    }
    records_[contents.object._unsafe_get_target()] =
        std::make_shared<aten::Call>(std::move(record));
  }

  IValue import(const IValue& value, const Source& source, Binding binding) {
    if (value.isTensor()) return import(value.toTensor(), source, binding);
    if (!value.isList() && !value.isTuple()) return value;
    std::vector<IValue> items;
    for (const IValue& item : items_of(value)) items.push_back(import(item, source, binding));
    if (value.isTuple()) return c10::ivalue::Tuple::create(std::move(items));
    return list_of(value.toList().elementType(), items);
  }

  IValue import(const at::Tensor& tensor, const Source& source, Binding binding) {
    if (is_number(tensor, source.is_number)) {
      ++next_input_;
      ++tensors_;
      const DType dtype = *dtype_of(tensor.scalar_type());
      const bool wrapped = tensor.unsafeGetTensorImpl()->is_wrapped_number();
      return placeholder(lowering_.known(number_in(tensor), dtype, wrapped), true);
    }
    const aten::Tensor stored = next_input(binding);
    if (tensor.is_quantized()) {
      const aten::Tensor scale = next_input(binding), zero_point = next_input(binding);
      lowering_.set_quantization(stored, scale, zero_point, channel_axis(tensor));
    }
    if (!tensor.is_neg()) return placeholder(stored, false);
    // The negated copy will do as long as nobody can tell that it is a copy.
    const jit::AliasDb aliases(graph_);
    auto* value = const_cast<jit::Value*>(source.value);
    decline_unless(is_tensor(value) && !aliases.hasWriters(value) &&
                       !aliases.mayContainAlias(value, graph_->outputs()),
                   "a lazily negated tensor is written, or a view of it is returned");
    return from_argument(call("aten::neg", "", {{stored}}, {"self"}), nullptr, false);
  }

  jit::Stack evaluate(const jit::Node* node, jit::Stack stack) {
    if (node->kind() == kGuard) {
      const auto actual = frozen_tensor(node->input(0)), expected = frozen_tensor(node->input(1));
      if (!actual || !expected || !actual->is_cpu() || !expected->is_cpu() ||
          !actual->equal(*expected))
        guard(to_argument(stack[0]), to_argument(stack[1]));
      return {};
    }
    switch (node->kind()) {
      case c10::prim::If: return branch(node->blocks()[stack[0].toBool() ? 0 : 1]);
      case c10::prim::ListConstruct:
        return {list_of(node->output()->type()->containedType(0), stack)};
      case c10::prim::TupleConstruct: return {c10::ivalue::Tuple::create(std::move(stack))};
      case c10::prim::ListUnpack:
      case c10::prim::TupleUnpack: return items_of(stack[0]).vec();
      case c10::prim::unchecked_cast: return stack;
      case c10::prim::Uninitialized: return {IValue::uninitialized()};
      case c10::prim::ConstantChunk: return chunk(node, stack[0]);
      default: break;
    }
    if (const auto fixed = gives_parameter(node) ? frozen_tensor(node->input(0)) : std::nullopt) {
      stack[0] = *fixed;
    } else if (speaks_of_tensors(node)) {
      return apply(node, stack);
    } else {
      decline_unless(is_bookkeeping(node), node->kind().toQualString(), " cannot be compiled");
    }
    try {
      node->getOperation()(stack);
    } catch (const std::exception&) {
      decline("it raises an exception");
    }
    return stack;
  }

  jit::Stack branch(const jit::Block* block) {
    for (const jit::Node* node : block->nodes()) walk(node);
    jit::Stack results;
    for (const jit::Value* output : block->outputs()) results.push_back(values_.at(output));
    return results;
  }

  jit::Stack apply(const jit::Node* node, const jit::Stack& stack) {
    const c10::FunctionSchema& schema = node->schema();
    decline_unless(!schema.is_vararg(), "there is no rule for this operator");
    aten::Call call{schema.name(), schema.overload_name()};
    call.arguments.reserve(stack.size());
    call.names.reserve(stack.size());
    bool on_sizes = false, on_data = false;
    for (size_t i = 0; i < stack.size(); ++i) {
      call.arguments.push_back(to_argument(stack[i], records_));
      call.names.push_back(schema.arguments()[i].name());
      const bool is_size = stack[i].isTensor() && placeholder_in(stack[i]).is_size;
      on_sizes |= is_size;
      on_data |= !is_size && (stack[i].isTensor() || stack[i].isTensorList());
    }
    if (gives_parameter(node)) {
      call.arguments.push_back({true});
      call.names.emplace_back("is_parameter");
    }
    bool is_size = wraps_size(node) || (on_sizes && !on_data);
    // Beside CUDA tensors, sizes stay on the CPU, and so does what is made with no device named.
    if (!is_on_cpu_ && !on_data) {
      const std::optional<int> device = schema.argumentIndexWithName("device");
      const bool is_placed = device && !stack[*device].isNone();
      decline_unless(is_placed || (!device && node->kind() != c10::prim::device), kSeveralDevices);
      is_size &= !is_placed;
    }
    result_.tensor_operators += !is_size && !reads_metadata(node);
    jit::Stack results;
    for (const aten::Argument& result : lowering_.apply(call)) {
      results.push_back(from_argument(result, node->output(results.size())->type(), is_size));
    }
    return results;
  }

  aten::Argument call(std::string_view op, std::string_view overload,
                      std::vector<aten::Argument> arguments, std::vector<std::string_view> names) {
    return lowering_.apply({op, overload, std::move(arguments), std::move(names)}).at(0);
  }

  IValue known_number(aten::Tensor tensor) {
    try {
      return from_argument(call("aten::item", "", {{tensor}}, {"self"}), nullptr, true);
    } catch (const Unsupported&) {
      return {};
    }
  }

  jit::Stack chunk(const jit::Node* node, const IValue& tensor) {
    ++result_.tensor_operators;
    const aten::Argument parts =
        call("aten::chunk", "",
             {to_argument(tensor), {node->i(c10::attr::chunks)}, {node->i(c10::attr::dim)}},
             {"self", "chunks", "dim"});
    return from_argument(parts, c10::ListType::ofTensors(), false).toListRef().vec();
  }

  void guard(const aten::Argument& actual, const aten::Argument& expected) {
    const auto shape = [&](const aten::Argument& tensor) {
      return from_argument(call("aten::size", "", {tensor}, {"self"}), c10::ListType::ofInts(),
                           true)
          .toIntVector();
    };
    if (shape(actual) != shape(expected)) throw GuardFailed();
    aten::Argument same = call("aten::eq", "Tensor", {actual, expected}, {"self", "other"});
    if (!shape(same).empty()) same = call("aten::all", "", {same}, {"self"});
    try {
      if (!std::get<bool>(call("aten::Bool", "Tensor", {same}, {"a"}).held)) throw GuardFailed();
    } catch (const Unsupported&) {
      verdicts_.push_back(std::get<aten::Tensor>(same.held));
    }
  }

  std::shared_ptr<jit::Graph> graph_;
  bool is_on_cpu_;
  aten::Lowering lowering_;
  std::unordered_map<const jit::Value*, IValue> values_;
  std::vector<aten::Tensor> verdicts_;
  Records records_;
  const at::Tensor* const* tensors_ = nullptr;  // The next to be imported.
  int64_t next_input_ = 0;
  Translation result_;
};

}  // namespace

std::variant<Translation, Refusal> translate(const std::shared_ptr<jit::Graph>& graph,
                                             const Sources& sources, const Operands& frozen,
                                             const Operands& operands, const Settings& settings) {
  const jit::Node* current = nullptr;
  try {
    Translator translator(graph, operands.device.value_or(at::kCPU), settings);
    translator.import(sources.frozen, frozen, true);
    translator.import(sources.varying, operands, false);
    for (const jit::Node* node : graph->nodes()) translator.walk(current = node);
    current = nullptr;
    return translator.finish();
  } catch (const Unsupported& refusal) {
    return Refusal{current, refusal.what()};
  }
}

}  // namespace glow::fusion
