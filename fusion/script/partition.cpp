#include "fusion/script/partition.h"

#include <algorithm>

#include "torch_glow/ir/types.h"

namespace glow::fusion {
namespace {

// A node that would have to be compared with more than this many stays behind them.
constexpr int64_t kMostOvertaken = 256;
// Each node that declines has the rest of its group fused again, one call deeper. From this depth
// on, that rest is also cut in two, which keeps the depth logarithmic.
constexpr int kDepthOfHalving = 8;

using Stages = std::vector<std::vector<jit::Node*>>;

// Groups run in the even stages and PyTorch in the odd ones, and each node takes the first stage
// that it can. A node is compared only with those that it overtakes, so the time is near linear.
// If some values are changing, every other even stage is for the members that see one.
class Scheduler {
 public:
  Scheduler(const Roles& roles, const Effects& effects, const FuseOptions& options)
      : roles_(roles), effects_(effects), changing_(options.changing) {}

  Stages schedule(jit::Block* block) {
    for (jit::Node* node : block->nodes()) place(node);
    return std::move(stages_);
  }

 private:
  void place(jit::Node* node) {
    const Role& role = roles_[node];
    const Effect& effect = effects_.of(node);
    size_t stage = last_barrier_;
    const auto changes = [&](const jit::Value* value) { return changing_.contains(value); };
    bool from_data = false, sees_change = std::ranges::any_of(node->outputs(), changes);
    for_each_operand(node, [&](jit::Value* operand) {
      const auto found = stage_of_.find(operand->node());
      if (found != stage_of_.end()) stage = std::max(stage, found->second);
      from_data |= holds_tensor(*operand->type()) && !dataless_.contains(operand->node());
      sees_change |= changes(operand);
    });
    // A group that copies the node takes its operands too.
    if (sees_change && role.copied)
      changing_.insert(node->outputs().begin(), node->outputs().end());
    if (role.fusible() && (!from_data || node->kind() == c10::prim::GetAttr))
      dataless_.insert(node);

    if (role.member || !role.copied) {
      const bool ordered = !role.member || effect.random;
      if (ordered) stage = std::max(stage, last_ordered_);
      if (effect.barrier) stage = std::max(stage, last_stage());
      // Work on weights and factories stays near its use, where it need not be written out.
      if (role.member && !from_data) stage = std::max(stage, previous_);
      stage = after_conflicts(node, stage);
      if (stage % 2 != (role.member ? 0 : 1)) ++stage;
      if (role.member && !changing_.empty() && (stage % 4 == 2) != sees_change) stage += 2;
      if (ordered) last_ordered_ = stage;
      if (effect.barrier) last_barrier_ = stage;
      previous_ = stage;
    }
    stages_.resize(std::max(stages_.size(), stage + 1));
    writers_.resize(stages_.size());
    stages_[stage].push_back(node);
    if (!effect.writes.empty()) writers_[stage].push_back(node);
    stage_of_[node] = stage;
  }

  size_t last_stage() const { return stages_.empty() ? 0 : stages_.size() - 1; }

  size_t after_conflicts(jit::Node* node, size_t earliest) const {
    const Stages& rivals = effects_.of(node).writes.empty() ? writers_ : stages_;
    const auto conflicts = [&](jit::Node* other) {
      return !roles_[other].copied && effects_.conflict(node, other);
    };
    int64_t overtaken = 0;
    for (size_t stage = last_stage(); stage > earliest; --stage) {
      overtaken += std::ssize(rivals[stage]);
      if (overtaken > kMostOvertaken || std::ranges::any_of(rivals[stage], conflicts)) return stage;
    }
    return earliest;
  }

  const Roles& roles_;
  const Effects& effects_;
  std::unordered_set<const jit::Value*> changing_;
  Stages stages_, writers_;
  std::unordered_map<const jit::Node*, size_t> stage_of_;
  std::unordered_set<const jit::Node*> dataless_;
  size_t last_barrier_ = 0, last_ordered_ = 0, previous_ = 0;
};

std::vector<Step> steps_of(const Stages& stages, const Roles& roles, int64_t most) {
  std::vector<Step> steps;
  for (const auto& stage : stages) {
    int64_t room = 0;
    for (jit::Node* node : stage) {
      if (!roles[node].member) continue;
      // Unpacking takes no room, so that it stays with the list's maker.
      const bool unpacks = node->kind() == c10::prim::ListUnpack;
      if (steps.empty() || !steps.back().is_group || (room == 0 && !unpacks)) {
        steps.push_back({.is_group = true});
        room = most;
      }
      steps.back().nodes.push_back(node);
      if (!unpacks) --room;
    }
    for (jit::Node* node : stage) {
      if (!roles[node].member) steps.push_back({{node}});
    }
  }
  return steps;
}

// Tells whether a value is used only by one group, directly or through the nodes that it copies.
class Confinement {
 public:
  Confinement(const Step& group, const Roles& roles)
      : members_(group.nodes.begin(), group.nodes.end()),
        block_(group.nodes.front()->owningBlock()),
        roles_(roles) {}

  bool holds(const jit::Value* value) {
    return std::ranges::all_of(value->uses(), [&](const jit::Use& use) { return holds(use.user); });
  }

 private:
  bool holds(const jit::Node* user) {
    while (user->owningBlock() != block_) user = user->owningBlock()->owningNode();
    if (members_.contains(user)) return true;
    const bool inside = roles_[user].copied && !roles_[user].member &&
                        std::ranges::all_of(user->outputs(), [&](auto* v) { return holds(v); });
    if (inside) members_.insert(user);
    return inside;
  }

  std::unordered_set<const jit::Node*> members_;
  const jit::Block* block_;
  const Roles& roles_;
};

// Returns whether any member had to go.
bool expel_misfits(const Step& group, Roles& roles, const FuseOptions& options, int64_t fewest) {
  const auto works = [](jit::Node* node) {
    bool found = is_tensor_operator(node);
    for (jit::Block* block : node->blocks()) {
      for_each_node(block, [&](jit::Node* inner) { found |= is_tensor_operator(inner); });
    }
    return found;
  };
  if (std::ssize(group.nodes) < fewest ||
      (!options.kinds && std::ranges::none_of(group.nodes, works))) {
    for (jit::Node* node : group.nodes) roles.leave_to_pytorch(node, "its group is too small");
    return true;
  }
  Confinement confinement(group, roles);
  bool expelled = false;
  for (jit::Node* node : group.nodes) {
    const auto fits = [&](const jit::Value* v) { return is_tensor(v) || confinement.holds(v); };
    if (std::ranges::all_of(node->outputs(), fits)) continue;
    roles.leave_to_pytorch(node, "its result is not a tensor, and is needed outside the group");
    expelled = true;
  }
  return expelled;
}

int64_t most_members(jit::Block* block, const Roles& roles, const FuseOptions& options) {
  int64_t most = options.depth == 0 ? options.settings->max_fusion_merge_size : 0;
  if (options.depth >= kDepthOfHalving) {
    const auto is_member = [&](const jit::Node* node) { return roles[node].member; };
    most = ceil_div(std::count_if(block->nodes().begin(), block->nodes().end(), is_member), 2);
  }
  return most > 0 ? std::min(most, kMostGroupNodes) : kMostGroupNodes;
}

}  // namespace

std::vector<Step> partition(jit::Block* block, Roles& roles, const Effects& effects,
                            const FuseOptions& options) {
  const int64_t fewest = options.depth == 0 ? options.settings->min_fusion_group_size : 0;
  const int64_t most = most_members(block, roles, options);
  while (true) {
    std::vector<Step> steps =
        steps_of(Scheduler(roles, effects, options).schedule(block), roles, most);
    bool changed = false;
    for (const Step& step : steps) {
      if (step.is_group) changed |= expel_misfits(step, roles, options, fewest);
    }
    if (!changed) return steps;
  }
}

}  // namespace glow::fusion
