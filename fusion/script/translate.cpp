#include "fusion/script/translate.h"

#include <torch/csrc/jit/ir/alias_analysis.h>

#include "fusion/script/pass.h"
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
  if (!value.isList() && !value.isTuple()) return plain_argument(value);
  std::vector<aten::Argument> items;
  for (const IValue& item : items_of(value)) items.push_back(to_argument(item, records));
  return {std::move(items)};
}

IValue from_argument(const aten::Argument& argument, const c10::TypePtr& type, bool is_size) {
  return std::visit(
      Overloaded{[](aten::None) { return IValue(); },
                 [&](aten::Tensor tensor) { return placeholder(tensor, is_size); },
                 [](const aten::Device& device) { return IValue(torch_device(device)); },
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

// The tensor, if nothing can ever change it.
std::optional<at::Tensor> frozen_tensor(const jit::Value* value) {
  if (!is_tensor(value) || !value->node()->hasAttribute(kFrozen)) return std::nullopt;
  return value->node()->t(c10::attr::value);
}

class Translator {
 public:
  Translator(const std::shared_ptr<jit::Graph>& graph, const Operands& operands,
             const Settings& settings, Tape* tape)
      : graph_(graph),
        is_on_cpu_(operands.device.value_or(at::kCPU).is_cpu()),
        importer_(operands, settings, tape) {}

  void import(std::span<const Source> sources, std::span<const jit::Value* const> values,
              const Operands& operands, bool frozen) {
    importer_.start(operands);
    for (const auto& contents : operands.packed) import(*contents, frozen);
    for (size_t i = 0; i < sources.size(); ++i)
      slot_of(values[i]) = import(*operands.values[i], sources[i], values[i]);
  }

  void walk(const jit::Node* node) {
    result_.kinds.push_back(node->kind());
    result_.detaches |= node->kind() == c10::aten::detach;
    if (node->outputs().size() == 1 && slot_of(node->output())) return;
    if (node->kind() == c10::prim::Constant) {
      slot_of(node->output()) = jit::toIValue(node->output());
      return;
    }
    jit::Stack stack;
    stack.reserve(node->inputs().size());
    for (const jit::Value* input : node->inputs()) stack.push_back(value_of(input));
    origin_ = origin_of(node);
    stack = evaluate(node, std::move(stack));
    decline_unless(stack.size() == node->outputs().size(), "it gives ", stack.size(),
                   " values where the graph expects ", node->outputs().size());
    for (size_t i = 0; i < stack.size(); ++i) slot_of(node->output(i)) = std::move(stack[i]);
  }

  Translation finish() {
    std::vector<aten::Tensor> results;
    for (const jit::Value* output : graph_->outputs()) {
      const Placeholder& result = placeholder_in(value_of(output));
      if (result.is_size && !is_on_cpu_)
        result_.sizes.push_back({results.size(), known_number(result.handle)});
      results.push_back(result.handle);
    }
    results.insert(results.end(), verdicts_.begin(), verdicts_.end());
    result_.forms.reserve(values_.size());
    for (const auto& value : values_) result_.forms.push_back(value ? form_of(*value) : 0);
    result_.lowered = importer_.finish(results);
    return std::move(result_);
  }

 private:
  std::optional<IValue>& slot_of(const jit::Value* value) {
    if (value->unique() >= values_.size()) values_.resize(value->unique() + 1);
    return values_[value->unique()];
  }
  const IValue& value_of(const jit::Value* value) { return slot_of(value).value(); }

  size_t form_of(const IValue& value) const {
    if (value.isTensor()) return importer_.form_of(placeholder_in(value).handle);
    if (value.isInt() || value.isDouble()) return IValue::hash(value);
    size_t form = 0;
    if (value.isList() || value.isTuple()) {
      for (const IValue& item : items_of(value)) form = c10::hash_combine(form, form_of(item));
    }
    return form;
  }

  // These visit tensors in the order in which Operands lists them.
  void import(const Unpacked& contents, bool frozen) {
    aten::Call record;
    for (const auto& [name, value, is_live] : contents.fields) {
      record.names.push_back(name);
      if (value.isTensor()) {
        decline_unless(!value.toTensor().is_neg(), "a bias is lazily negated");
        record.arguments.push_back(
            {importer_.next_stored(is_live && !frozen ? Binding::Live : Binding::Frozen)});
      } else {
        record.arguments.push_back(to_argument(value, records_));
      }
    }
    records_[contents.object._unsafe_get_target()] =
        std::make_shared<aten::Call>(std::move(record));
  }

  IValue import(const IValue& value, const Source& source, const jit::Value* origin) {
    if (is_packed(value))
      importer_.identify(records_.at(identity_of(value)), value, source.binding);
    if (value.isTensor()) return import(value.toTensor(), source, origin);
    if (!value.isList() && !value.isTuple()) return value;
    std::vector<IValue> items;
    for (const IValue& item : items_of(value)) items.push_back(import(item, source, origin));
    if (value.isTuple()) return c10::ivalue::Tuple::create(std::move(items));
    return list_of(value.toList().elementType(), items);
  }

  IValue import(const at::Tensor& tensor, const Source& source, const jit::Value* origin) {
    const aten::Tensor stored = importer_.next(source);
    if (is_number(tensor, source.is_number)) return placeholder(stored, true);
    if (!tensor.is_neg()) return placeholder(stored, false);
    // The negated copy will do as long as nobody can tell that it is a copy.
    const jit::AliasDb aliases(graph_);
    auto* value = const_cast<jit::Value*>(origin);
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
    } catch (const std::bad_alloc&) {
      throw;
    } catch (const std::exception&) {
      decline("it raises an exception");
    }
    return stack;
  }

  jit::Stack branch(const jit::Block* block) {
    for (const jit::Node* node : block->nodes()) walk(node);
    jit::Stack results;
    for (const jit::Value* output : block->outputs()) results.push_back(value_of(output));
    return results;
  }

  jit::Stack apply(const jit::Node* node, const jit::Stack& stack) {
    const c10::FunctionSchema& schema = node->schema();
    decline_unless(!schema.is_vararg(), "there is no rule for this operator");
    aten::Call call{schema.name(), schema.overload_name(), {}, {}, origin_};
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
    for (const aten::Argument& result : importer_.apply(call)) {
      results.push_back(from_argument(result, node->output(results.size())->type(), is_size));
    }
    return results;
  }

  aten::Argument call(std::string_view op, std::string_view overload,
                      std::vector<aten::Argument> arguments, std::vector<std::string_view> names) {
    return importer_.apply({op, overload, std::move(arguments), std::move(names), origin_}).at(0);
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
  Importer importer_;
  std::vector<std::optional<IValue>> values_;  // By their numbers in the graph.
  std::vector<aten::Tensor> verdicts_;
  Records records_;
  Origin origin_ = kNoOrigin;
  Translation result_;
};

}  // namespace

GraphSources sources_of(jit::Graph& graph) {
  std::vector<std::pair<Source, const jit::Value*>> frozen, varying;
  std::unordered_map<const jit::Value*, size_t> position;
  const auto add_varying = [&](Source source, const jit::Value* value) {
    position.emplace(value, varying.size());
    varying.emplace_back(std::move(source), value);
  };
  for (const jit::Value* input : graph.inputs()) add_varying({}, input);
  for_each_node(graph.block(), [&](jit::Node* node) {
    if (node->kind() == c10::prim::GetAttr) {
      const auto holder = position.find(node->input());
      if (holder == position.end()) return;
      const auto& type = node->input()->type()->expectRef<c10::ClassType>();
      add_varying({Source::Kind::Attribute, Binding::Live, holder->second,
                   type.getAttributeSlot(node->s(c10::attr::name))},
                  node->output());
    } else if (is_weight_constant(node)) {
      const bool is_frozen = node->hasAttribute(kFrozen);
      Source source{.kind = Source::Kind::Constant,
                    .binding = is_frozen ? Binding::Frozen : Binding::Live,
                    .constant = *jit::toIValue(node->output())};
      source.is_number = source.constant.isTensor() && (is_frozen || node->hasAttribute(kReadOnly));
      if (is_frozen) {
        frozen.emplace_back(std::move(source), node->output());
      } else {
        add_varying(std::move(source), node->output());
      }
    }
  });
  const auto is_weight = [](const auto& entry) {
    return !entry.first.is_number || !is_number(entry.first.constant.toTensor(), true);
  };
  GraphSources found;
  found.sources.frozen_numbers = std::ranges::stable_partition(frozen, is_weight).size();
  for (const auto* entries : {&frozen, &varying}) {
    for (const auto& [source, value] : *entries) {
      (entries == &frozen ? found.sources.frozen : found.sources.varying).push_back(source);
      found.values.push_back(value);
    }
  }
  return found;
}

std::variant<Translation, Refusal> translate(const std::shared_ptr<jit::Graph>& graph,
                                             const Body& body,
                                             std::span<const jit::Value* const> values,
                                             const Operands& operands, const Settings& settings,
                                             Tape* tape) {
  const jit::Node* current = nullptr;
  size_t place = 0;
  try {
    Translator translator(graph, operands, settings, tape);
    const Sources& sources = body.sources;
    translator.import(sources.frozen, values, body.frozen, true);
    translator.import(sources.varying, values.subspan(sources.frozen.size()), operands, false);
    for (const jit::Node* node : graph->nodes()) {
      translator.walk(current = node);
      ++place;
    }
    current = nullptr;
    return translator.finish();
  } catch (const Unsupported& refusal) {
    if (!current) return Refusal{refusal.what()};
    return Refusal{refusal.what(), place, operator_name(current)};
  }
}

}  // namespace glow::fusion
