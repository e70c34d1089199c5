#include "fusion/script/effects.h"

#include <torch/csrc/jit/ir/ir_views.h>

#include <algorithm>
#include <array>

#include "fusion/script/nodes.h"

namespace glow::fusion {
namespace {

// Norms update their running statistics without saying so in their schemas.
bool updates_statistics(const jit::Node* node, const c10::Argument& argument) {
  if (!argument.name().starts_with("running_")) return false;
  for (const char* name : {"training", "use_input_stats"}) {
    if (const auto position = node->schema().argumentIndexWithName(name)) {
      return jit::constant_as<bool>(node->input(*position)).value_or(true);
    }
  }
  return true;
}

const Symbol kQuantizedRelu6 = Symbol::fromQualString("quantized::relu6");

// Nor does quantized::relu6 say that it writes to its operand and returns it.
bool may_work_in_place(const jit::Node* node) {
  return node->kind() == kQuantizedRelu6 && jit::constant_as<bool>(node->input(1)).value_or(true);
}

constexpr auto kUndeclaredViews = std::to_array<std::string_view>({"dropout",
                                                                   "feature_dropout",
                                                                   "alpha_dropout",
                                                                   "feature_alpha_dropout",
                                                                   "type_as",
                                                                   "atleast_1d",
                                                                   "atleast_2d",
                                                                   "atleast_3d",
                                                                   "broadcast_tensors",
                                                                   "meshgrid",
                                                                   "cartesian_prod",
                                                                   "sum_to_size",
                                                                   "unsafe_chunk",
                                                                   "unsafe_split",
                                                                   "unsafe_split_with_sizes",
                                                                   "_unsafe_view",
                                                                   "_reshape_from_tensor",
                                                                   "to_dense",
                                                                   "dequantize",
                                                                   "conj_physical",
                                                                   "data"});

// The operand that a node may return, or return views of, though its schema promises new tensors.
jit::Value* undeclared_base(const jit::Node* node) {
  if (may_work_in_place(node)) return node->input(0);
  if (!node->kind().is_aten() || node->outputs().size() != 1) return nullptr;
  if (node->kind() == c10::aten::einsum && node->inputs().size() > 1) {
    const jit::Node* operands = node->input(1)->node();
    const bool multiplies =
        operands->kind() == c10::prim::ListConstruct && operands->inputs().size() > 1;
    return multiplies ? nullptr : node->input(1);
  }
  const std::string_view name = node->kind().toUnqualString();
  return std::ranges::count(kUndeclaredViews, name) > 0 ? node->input(0) : nullptr;
}

bool differ_in_dtype_or_device(const jit::Value* a, const jit::Value* b) {
  const auto x = a->type()->cast<c10::TensorType>(), y = b->type()->cast<c10::TensorType>();
  return x && y && x->isComplete() && y->isComplete() &&
         (x->scalarType() != y->scalarType() || x->device() != y->device());
}

// Operators on any type, such as those that unpack a tuple, declare no aliases.
bool may_pass_on(const c10::Argument& argument, const jit::Value* result) {
  const c10::Type& type = *argument.type();
  const bool is_generic = type.hasFreeVariables() || type.kind() == c10::TypeKind::AnyType;
  return argument.alias_info() || (is_generic && holds_tensor(*result->type()));
}

// The values whose memory this one may share, one step back.
std::vector<jit::Value*> possible_bases(jit::Value* result) {
  jit::Node* node = result->node();
  if (jit::Value* base = undeclared_base(node)) return {base};
  const c10::FunctionSchema* schema = node->maybeSchema();
  std::vector<jit::Value*> bases;
  for (size_t i = 0; i < node->inputs().size(); ++i) {
    if (!schema || (i < schema->arguments().size() && may_pass_on(schema->arguments()[i], result)))
      bases.push_back(node->input(i));
  }
  for (jit::Block* block : node->blocks())
    bases.push_back(block->outputs()[result->offset() + (node->kind() == c10::prim::Loop)]);
  if (result->type()->containedTypes().empty()) return bases;
  for (const auto& [user, place] : result->uses()) {
    if (place == 0 && std::ranges::count(written_inputs(user), result) > 0)
      std::ranges::copy(user->inputs(), std::back_inserter(bases));
  }
  return bases;
}

std::vector<jit::Value*> roots_of(std::vector<jit::Value*> pending) {
  std::vector<jit::Value*> roots;
  for (std::unordered_set<jit::Value*> seen; !pending.empty();) {
    jit::Value* value = pending.back();
    pending.pop_back();
    if (!seen.insert(value).second) continue;
    if (value->node()->inputs().empty()) roots.push_back(value);
    for (jit::Value* base : possible_bases(value)) {
      if (!differ_in_dtype_or_device(value, base)) pending.push_back(base);
    }
  }
  return roots;
}

bool holds_list(const c10::Type& type) {
  return type.kind() == c10::TypeKind::ListType ||
         std::ranges::any_of(type.containedTypes(),
                             [](const auto& item) { return holds_list(*item); });
}

}  // namespace

bool is_declared_written(const c10::Argument& argument) {
  const c10::AliasInfo* alias = argument.alias_info();
  return alias && (alias->isWrite() ||
                   std::ranges::any_of(alias->containedTypes(), &c10::AliasInfo::isWrite));
}

std::vector<jit::Value*> written_inputs(jit::Node* node) {
  std::vector<jit::Value*> written;
  const c10::FunctionSchema* schema = node->maybeSchema();
  if (!schema) return written;
  if (may_work_in_place(node)) return {node->input(0)};
  for (size_t i = 0; i < schema->arguments().size(); ++i) {
    const c10::Argument& argument = schema->arguments()[i];
    if (is_declared_written(argument) || updates_statistics(node, argument))
      written.push_back(node->input(i));
  }
  return written;
}

bool may_resize(const jit::Node* node) {
  const jit::Operator* op = node->maybeOperator();
  return op && (std::ranges::count(op->getTags(), at::Tag::inplace_view) > 0 ||
                std::ranges::any_of(op->schema().arguments(), &c10::Argument::is_out));
}

std::vector<jit::Value*> write_roots(jit::Graph& trace) {
  std::vector<jit::Value*> written, handed_to_python;
  for (jit::Node* node : trace.nodes()) {
    std::ranges::copy(written_inputs(node), std::back_inserter(written));
    if (node->kind() == c10::prim::PythonOp)
      std::ranges::copy(node->inputs(), std::back_inserter(handed_to_python));
  }
  std::vector<jit::Value*> roots = roots_of(std::move(written));
  // Keeping every weight that Python sees would cost each call a copy of them.
  std::ranges::copy_if(roots_of(std::move(handed_to_python)), std::back_inserter(roots),
                       [&](const jit::Value* root) { return root->node() == trace.param_node(); });
  return roots;
}

std::vector<jit::Value*> result_roots(jit::Graph& graph) { return roots_of(graph.outputs().vec()); }

Effects::Effects(const std::shared_ptr<jit::Graph>& graph) : graph_(graph) {
  Effect whole;
  collect(graph->block(), whole);
  pure_ = whole.writes.empty() && !whole.barrier;
  writes_.insert(writes_.end(), whole.writes.begin(), whole.writes.end());
}

void Effects::collect(jit::Block* block, Effect& whole) {
  for (jit::Node* node : block->nodes()) {
    if (node->kind() == c10::prim::Constant || node->kind() == c10::prim::GetAttr) continue;
    Effect effect{written_inputs(node), node->isNondeterministic(), node->hasSideEffects()};
    resizes_ |= may_resize(node);
    for (jit::Value* changed : effect.barrier ? node->inputs().vec() : effect.writes) {
      if (holds_list(*changed->type())) changed_containers_.push_back(changed);
    }
    if (node->kind() == c10::prim::SetAttr) {
      assigned_.insert(node->s(c10::attr::name));
    } else if (effect.barrier) {
      hidden_assignments_ |= std::ranges::any_of(node->inputs(), [](const jit::Value* input) {
        return input->type()->kind() == c10::TypeKind::ClassType ||
               input->type()->kind() == c10::TypeKind::InterfaceType;
      });
    }
    if (effect.barrier) writes_.insert(writes_.end(), node->inputs().begin(), node->inputs().end());
    if (jit::Value* base = undeclared_base(node))
      hidden_aliases_.emplace_back(node->output(), base);
    if (node->kind() == c10::prim::Loop) {
      const jit::LoopView loop(node);
      for (size_t i = 0; i < loop.carriedInputs().size(); ++i) {
        hidden_aliases_.emplace_back(loop.carriedOutputs()[i], loop.carriedInputs()[i]);
        hidden_aliases_.emplace_back(loop.bodyCarriedInputs()[i], loop.bodyCarriedOutputs()[i]);
      }
    }
    for (jit::Block* inner : node->blocks()) collect(inner, effect);
    if (effect.writes.empty() && !effect.random && !effect.barrier) continue;
    whole.writes.insert(whole.writes.end(), effect.writes.begin(), effect.writes.end());
    whole.random |= effect.random;
    whole.barrier |= effect.barrier;
    effects_.emplace(node, std::move(effect));
  }
}

const Effect& Effects::of(const jit::Node* node) const {
  static const Effect none;
  const auto found = effects_.find(node);
  return found == effects_.end() ? none : found->second;
}

const jit::AliasDb& Effects::aliases() const {
  if (!aliases_) aliases_ = std::make_unique<jit::AliasDb>(graph_);
  return *aliases_;
}

std::vector<jit::Value*> Effects::with_hidden_sources(std::vector<jit::Value*> values) const {
  auto unused = hidden_aliases_;
  const auto follow = [&](const auto& link) {
    if (!aliases().mayContainAlias(link.first, values)) return false;
    values.push_back(link.second);
    return true;
  };
  while (std::erase_if(unused, follow) > 0) {
  }
  return values;
}

bool Effects::writes_into(jit::Node* writer, jit::Node* user) const {
  const std::vector<jit::Value*>& writes = of(writer).writes;
  if (writes.empty()) return false;
  std::vector<jit::Value*> used;
  for_each_operand(user, [&](jit::Value* value) { used.push_back(value); });
  return aliases().mayContainAlias(with_hidden_sources(writes), with_hidden_sources(used));
}

bool Effects::conflict(jit::Node* a, jit::Node* b) const {
  return writes_into(a, b) || writes_into(b, a);
}

bool Effects::is_written(const jit::Value* value) const {
  if (pure_) return false;
  if (value->type()->kind() == c10::TypeKind::ListType) {
    // Alias analysis takes a write to one piece of a split for a write to the list.
    if (changed_containers_.empty() ||
        !aliases().mayContainAlias(const_cast<jit::Value*>(value),
                                   with_hidden_sources(changed_containers_))) {
      return false;
    }
  }
  if (!hidden_writes_) {
    const std::vector<jit::Value*> all = with_hidden_sources(writes_);
    hidden_writes_.emplace(all.begin() + std::ssize(writes_), all.end());
  }
  return aliases().hasWriters(value) ||
         aliases().mayContainAlias(const_cast<jit::Value*>(value), *hidden_writes_);
}

bool Effects::is_assigned(const std::string& attribute) const {
  return hidden_assignments_ || assigned_.contains(attribute);
}

}  // namespace glow::fusion
