#include "fusion/script/roles.h"

#include <algorithm>
#include <iostream>

#include "fusion/packed.h"

namespace glow::fusion {
namespace {

Role left_because(std::string reason) { return {.reason = std::move(reason)}; }

bool gives_tensors(const jit::Node* node) {
  return std::ranges::any_of(
      node->outputs(), [](const jit::Value* output) { return holds_tensor(*output->type()); });
}

bool is_list(const jit::Value* value) { return value->type()->kind() == c10::TypeKind::ListType; }

bool is_within(const jit::Node* node, const jit::Node* outer) {
  while (node != nullptr && node != outer) node = node->owningBlock()->owningNode();
  return node != nullptr;
}

bool is_numeric(const jit::Value* value) {
  return value->type()->isSubtypeOf(*c10::NumberType::get());
}

}  // namespace

Roles::Roles(jit::Graph& graph, const Effects& effects, const FuseOptions& options)
    : effects_(effects), options_(options) {
  classify_block(graph.block(), true);
  // A size that leaves as a tensor, as in `return x.size(0)`, is computed by a group too.
  for_each_node(graph.block(), [&](jit::Node* node) {
    Role& role = roles_.at(node);
    role.member |= role.copied && is_tensor_operator(node) && gives_tensors(node) &&
                   std::ranges::any_of(node->outputs(), [&](auto* v) { return leaves_groups(v); });
  });
}

const Role& Roles::operator[](const jit::Node* node) const {
  static const Role boundary;
  const auto found = roles_.find(node);
  return found == roles_.end() ? boundary : found->second;
}

void Roles::leave_to_pytorch(const jit::Node* node, std::string reason) {
  Role& role = roles_.at(node);
  role.member = false;
  if (!role.copied) role.reason = std::move(reason);
}

void Roles::classify_block(jit::Block* block, bool in_range) {
  const Settings& settings = *options_.settings;
  const bool top = block->owningNode() == nullptr && options_.depth == 0;
  int64_t index = 0;
  for (jit::Node* node : block->nodes()) {
    if (top) {
      if (settings.print_jit_node_indices) std::cout << "index " << index << ": " << *node;
      in_range = index >= settings.fusion_start_index &&
                 (settings.fusion_end_index < 0 || index < settings.fusion_end_index);
      ++index;
    }
    for (jit::Block* inner : node->blocks()) {
      std::ranges::copy_if(inner->inputs(), std::inserter(loop_numbers_, loop_numbers_.end()),
                           is_numeric);
      classify_block(inner, in_range);
    }
    const auto varies = [&](const jit::Value* input) { return loop_numbers_.contains(input); };
    if (std::ranges::none_of(node->inputs(), varies)) {
      roles_[node] = classify(node, in_range);
      continue;
    }
    roles_[node] = left_because("it takes a number that changes with each turn of a loop");
    if (node->blocks().empty()) {
      for (const jit::Value* output : node->outputs()) {
        if (!holds_tensor(*output->type())) loop_numbers_.insert(output);
      }
    }
  }
  if (top && settings.print_jit_node_indices) std::cout.flush();
}

Role Roles::classify(jit::Node* node, bool in_range) const {
  if (const auto found = options_.declined.find(node); found != options_.declined.end()) {
    return left_because(found->second);
  }
  if (is_blocklisted(node, options_.settings->blocklist)) return left_because("it is blocklisted");
  Role attribute{.copied = true, .known = true, .from_attributes = true};
  if (node->kind() == c10::prim::Constant) return attribute;
  if (node->kind() == c10::prim::GetAttr) {
    // Plans belong to the object that they read, and only a module lasts from call to call.
    const auto owner = node->input()->type()->cast<c10::ClassType>();
    const bool stable =
        owner && owner->is_module() && !effects_.is_assigned(node->s(c10::attr::name));
    return stable ? attribute : Role{};
  }
  if (!in_range) return left_because("it is outside the range of fusion indices");
  if (options_.kinds) {
    const bool chosen = is_blocklisted(node, *options_.kinds);
    return chosen ? Role{.member = true} : left_because("its kind was not asked for");
  }
  if (node->kind() == c10::prim::PythonOp) return left_because("it calls Python");
  if (speaks_of_tensors(node)) {
    if (std::string reason = why_unsupported(node); !reason.empty()) return left_because(reason);
  }
  if (!std::ranges::all_of(node->inputs(), is_keyable) ||
      !std::ranges::all_of(node->outputs(), is_keyable)) {
    return left_because("it takes or gives a type other than tensors, numbers and their lists");
  }
  if (touches_written(node, is_list)) return left_because("it uses a list that is changed");
  if (node->kind() == c10::prim::If) return classify_branch(node);
  if (speaks_of_tensors(node)) return classify_tensor_operator(node);
  return is_bookkeeping(node) ? classify_bookkeeping(node) : Role{};
}

Role Roles::classify_bookkeeping(jit::Node* node) const {
  const auto inputs = node->inputs();
  // The items of a list that a group makes come from that same group.
  const bool opens_result = gives_tensors(node) && std::ranges::any_of(inputs, [&](auto* input) {
                              return is_list(input) && (*this)[input->node()].member;
                            });
  if (opens_result) return {.member = true};
  return {.copied = true,
          .known = std::ranges::all_of(
              inputs, [&](auto* input) { return holds_tensor(*input->type()) || is_known(input); }),
          .from_attributes = std::ranges::all_of(
              inputs, [&](auto* input) { return (*this)[input->node()].from_attributes; })};
}

Role Roles::classify_tensor_operator(jit::Node* node) const {
  if (node->kind() == kGuard) return {.member = true};
  if (std::ranges::any_of(node->inputs(), [&](auto* input) { return is_repacked(input); }))
    return left_because("its weights are packed anew on each call");
  if (reads_metadata(node)) {
    return {.member = effects_.resizes(), .copied = !effects_.resizes(), .known = true};
  }
  bool on_sizes = false, on_data = false;
  for (const jit::Value* input : node->inputs()) {
    if (!holds_tensor(*input->type())) continue;
    const auto constant = jit::toIValue(input);
    const bool is_literal = constant && constant->isTensor() && constant->toTensor().dim() == 0;
    (is_literal || is_size_tensor(input) ? on_sizes : on_data) = true;
  }
  if (wraps_size(node) || (on_sizes && !on_data)) {
    const bool stable = !(on_data && effects_.resizes()) && !touches_written(node, is_tensor) &&
                        !effects_.of(node).random;
    return {.member = !stable, .copied = stable, .known = true};
  }
  return gives_tensors(node) || gives_parameter(node)
             ? Role{.member = true}
             : left_because("it turns data into a Python value");
}

// A plan takes one side of a branch whose condition it knows. Scripted modules are full of checks
// and of tests of `training`, which would otherwise cut them into a group per layer.
Role Roles::classify_branch(jit::Node* node) const {
  const bool by_attributes = (*this)[node->input()->node()].from_attributes;
  bool fits = true, computes = false, all_copied = true;
  for (jit::Block* block : node->blocks()) {
    for_each_node(block, [&](jit::Node* inner) {
      const Role& role = (*this)[inner];
      const bool complains = inner->kind() == c10::prim::RaiseException ||
                             inner->kind() == c10::aten::warn || inner->kind() == c10::aten::format;
      // A plan that took this side would decline, but most modules never do: the padding modes of
      // quantized convolutions are such sides.
      const bool fills_own_list =
          by_attributes && std::ranges::any_of(inner->inputs(), [&](auto* input) {
            return is_list(input) && is_within(input->node(), node) && effects_.is_written(input);
          });
      fits &= !is_blocklisted(inner, options_.settings->blocklist) &&
              (role.fusible() || complains || fills_own_list || !inner->blocks().empty() ||
               is_bookkeeping(inner));
      computes |= role.member && is_tensor_operator(inner);
      all_copied &= role.copied;
    });
  }
  if (!fits || !is_known(node->input())) return {};
  if (all_copied) return {.copied = true, .known = !gives_tensors(node)};
  return {.member = !computes || by_attributes || options_.pinned};
}

bool Roles::is_known(const jit::Value* value) const {
  return (*this)[value->node()].known || value->node() == value->owningGraph()->param_node();
}

// A plan serves one packed object, so it would serve one call.
bool Roles::is_repacked(const jit::Value* value) const {
  return holds_packed(*value->type()) && !is_known(value);
}

bool Roles::is_size_tensor(const jit::Value* value) const {
  return (*this)[value->node()].known && speaks_of_tensors(value->node());
}

bool Roles::touches_written(jit::Node* node, bool (*matters)(const jit::Value*)) const {
  const auto written = [&](const jit::Value* v) { return matters(v) && effects_.is_written(v); };
  return std::ranges::any_of(node->inputs(), written) ||
         std::ranges::any_of(node->outputs(), written);
}

bool Roles::leaves_groups(const jit::Value* value) const {
  return std::ranges::any_of(value->uses(), [&](const jit::Use& use) {
    const bool packs = use.user->kind() == c10::prim::TupleConstruct ||
                       use.user->kind() == c10::prim::ListConstruct;
    return packs ? leaves_groups(use.user->output()) : !(*this)[use.user].fusible();
  });
}

}  // namespace glow::fusion
