#include "fusion/script/cut.h"

#include <algorithm>
#include <functional>

#include "fusion/script/interpreted.h"
#include "fusion/script/operator.h"

namespace glow::fusion {
namespace {

// Planning fewer takes under a millisecond, which is not worth the fusion that a cut loses.
constexpr int64_t kFewestSteadyOperators = 64;

// On a constant: its place among the whole group's weights.
const Symbol kWeightPlace = Symbol::attr("weight_place");

bool is_worth_cutting(jit::Graph& graph, const std::function<bool(const jit::Value*)>& changes) {
  int64_t steady = 0, changing = 0;
  for (const jit::Node* node : graph.nodes()) {
    if (!is_tensor_operator(node) || wraps_size(node)) continue;
    const bool sees_change = std::ranges::any_of(node->inputs(), changes) ||
                             std::ranges::any_of(node->outputs(), changes);
    ++(sees_change ? changing : steady);
  }
  return changing > 0 && steady >= std::max(changing, kFewestSteadyOperators);
}

std::vector<jit::Value*> values_of(jit::Graph& graph) {
  std::vector<jit::Value*> values = graph.inputs().vec();
  for_each_node(graph.block(), [&](jit::Node* node) {
    values.insert(values.end(), node->outputs().begin(), node->outputs().end());
  });
  return values;
}

// Groups with the same weights in the same order share a compiler, and so what it has packed. One
// with live weights must not, since those are told apart only by their places.
void lend_weights(jit::Graph& piece, std::span<const jit::Value* const> weights) {
  std::vector<jit::Node*> own;
  bool has_live = false;
  for_each_node(piece.block(), [&](jit::Node* node) {
    if (node->hasAttribute(kWeightPlace)) own.push_back(node);
    has_live |= node->kind() == c10::prim::GetAttr ||
                (is_weight_constant(node) && !node->hasAttribute(kFrozen));
  });
  if (own.empty() || has_live) return;
  std::vector<jit::Value*> all;
  jit::Node* first = *piece.nodes().begin();
  for (const jit::Value* weight : weights) {
    jit::Node* twin = piece.createClone(const_cast<jit::Node*>(weight->node()), {});
    all.push_back(twin->insertBefore(first)->output());
  }
  for (jit::Node* node : own) {
    node->output()->replaceAllUsesWith(all.at(node->i(kWeightPlace)));
    node->destroy();
  }
}

// Empty unless it is made of numbers that nothing can change.
Key key_of_constant(const jit::Node* constant) {
  const Source source{.kind = Source::Kind::Constant,
                      .constant = jit::toIValue(constant->output()).value_or(IValue()),
                      .is_number = constant->hasAttribute(kFrozen)};
  const Operands operands({&source, 1}, {});
  return operands.obstacle || operands.device || source.constant.isObject() ? Key() : operands.key;
}

// Equal for pieces that compute the same from their inputs. Empty if it cannot tell.
Key structure_of(jit::Graph& piece) {
  Key key;
  std::unordered_map<const jit::Value*, int64_t> numbers;
  const auto define = [&](c10::ArrayRef<jit::Value*> values) {
    key.push_back(std::ssize(values));
    for (const jit::Value* value : values) {
      numbers.emplace(value, std::ssize(numbers));
      const std::string type = value->type()->annotation_str();
      key.append(type.c_str(), type.c_str() + type.size() + 1);
    }
  };
  const auto use = [&](c10::ArrayRef<jit::Value*> values) {
    key.push_back(std::ssize(values));
    for (const jit::Value* value : values) key.push_back(numbers.at(value));
  };
  define(piece.inputs());
  for (jit::Node* node : piece.nodes()) {
    key.push_back(node->kind());
    if (node->kind() == c10::prim::Constant) {
      const Key constant = key_of_constant(node);
      if (constant.empty()) return {};
      key.append(constant);
    } else if (node->hasAttributes() || !node->blocks().empty()) {
      return {};
    }
    use(node->inputs());
    define(node->outputs());
  }
  use(piece.outputs());
  return key;
}

// Equal layers then make one plan between them.
void share_equal_groups(const std::vector<jit::Node*>& groups) {
  std::unordered_map<Key, std::vector<jit::Node*>, KeyHash> equals;
  for (jit::Node* group : groups) {
    if (Key key = structure_of(*group->g(c10::attr::Subgraph)); !key.empty())
      equals[std::move(key)].push_back(group);
  }
  for (const auto& [key, users] : equals) {
    GroupContext context = context_of(users[0]);
    context.shared = make_group(users[0], std::ssize(users));
    for (jit::Node* user : users) set_context(user, context);
  }
}

}  // namespace

std::shared_ptr<const Fallback> cut_at_changes(jit::Graph& graph, const Forms& before,
                                               const Forms& after,
                                               std::span<const jit::Value* const> weights,
                                               FuseOptions options) {
  const auto changes = [&](const jit::Value* value) {
    const size_t place = value->unique();
    return place < std::min(before.size(), after.size()) && before[place] != after[place];
  };
  if (!is_worth_cutting(graph, changes)) return nullptr;

  const std::shared_ptr<jit::Graph> copy = graph.copy();
  const std::vector<jit::Value*> originals = values_of(graph), twins = values_of(*copy);
  std::unordered_map<const jit::Value*, jit::Value*> twin_of;
  for (size_t i = 0; i < originals.size(); ++i) {
    twin_of.emplace(originals[i], twins[i]);
    if (changes(originals[i])) options.changing.insert(twins[i]);
  }
  for (int64_t place = 0; place < std::ssize(weights); ++place)
    twin_of.at(weights[place])->node()->i_(kWeightPlace, place);
  if (!fuse(copy, options).empty()) return nullptr;

  std::vector<jit::Node*> groups;
  for_each_node(copy->block(), [&](jit::Node* node) {
    if (node->kind() == kFusionGroup) groups.push_back(node);
  });
  for (const jit::Node* group : groups) lend_weights(*group->g(c10::attr::Subgraph), weights);
  share_equal_groups(groups);
  return std::make_shared<Interpreted>(copy, std::vector<Leftover>());
}

}  // namespace glow::fusion
