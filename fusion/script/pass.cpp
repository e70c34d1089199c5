#include "fusion/script/pass.h"

#include <torch/csrc/jit/passes/remove_mutation.h>
#include <torch/csrc/jit/runtime/custom_operator.h>

#include <algorithm>
#include <ranges>

#include "fusion/modes.h"
#include "fusion/packed.h"
#include "fusion/script/partition.h"

namespace glow::fusion {
namespace {

const Symbol kContext = Symbol::attr("context");

// TorchScript's interpreter may run a loop in the middle of loading a later node's operands. It
// then frees a value that both use in the loop's first turn. A node between them prevents that.
const jit::RegisterOperators fence_operator({jit::Operator(
    "glow::end_of_loop() -> ()", [](jit::Stack& /*stack*/) {},
    c10::AliasAnalysisKind::CONSERVATIVE)});

void fence_loop(jit::Node* loop) {
  const Symbol fence = Symbol::fromQualString("glow::end_of_loop");
  if (loop->next()->kind() != fence) loop->owningGraph()->create(fence, 0)->insertAfter(loop);
}

struct HeldContext : torch::CustomClassHolder {
  explicit HeldContext(GroupContext context) : context(std::move(context)) {}
  GroupContext context;
};

// Makes the node of one group, and moves the members into it.
class Extraction {
 public:
  Extraction(const Step& step, const Roles& roles, const FuseOptions& options)
      : roles_(roles), body_(std::make_shared<jit::Graph>()) {
    group_ = step.nodes.front()->owningGraph()->create(kFusionGroup, 0);
    group_->g_(c10::attr::Subgraph, body_);
    group_->setSourceRange(step.nodes.front()->sourceRange());
    if (options.pinned || options.depth > 0)
      set_context(group_,
                  {options.pinned ? options.settings : nullptr, options.depth, options.veto});
    for (jit::Node* member : step.nodes) copy(member);
    if (!options.pinned && options.depth == 0) take_owner();
  }

  jit::Node* group() const { return group_; }

  // Only nodes that stay may still use the members.
  void replace(const Step& step) {
    for (jit::Node* member : step.nodes | std::views::reverse) {
      for (jit::Value* result : member->outputs() | std::views::reverse) {
        if (!result->hasUses()) continue;
        body_->block()->insertOutput(0, inner_.at(result));
        result->replaceAllUsesWith(group_->insertOutput(0)->copyMetadata(result));
      }
      member->destroy();
    }
  }

 private:
  // PyTorch never frees a method's code. So even a group that reads nothing of its module takes it
  // as an input, and its plans go when the module does.
  void take_owner() {
    const auto outer = group_->owningGraph()->inputs();
    if (!outer.empty() && outer[0]->type()->is_module()) inner(outer[0]);
  }

  void copy(jit::Node* node) {
    jit::Node* twin = body_->createClone(node, [&](jit::Value* value) { return inner(value); });
    body_->appendNode(twin);
    for (size_t i = 0; i < node->outputs().size(); ++i) inner_[node->output(i)] = twin->output(i);
  }

  jit::Value* inner(jit::Value* value) {
    if (const auto found = inner_.find(value); found != inner_.end()) return found->second;
    if (roles_[value->node()].copied) {
      copy(value->node());
    } else {
      group_->addInput(value);
      inner_[value] = body_->addInput()->copyMetadata(value);
    }
    return inner_.at(value);
  }

  const Roles& roles_;
  std::shared_ptr<jit::Graph> body_;
  jit::Node* group_;
  std::unordered_map<const jit::Value*, jit::Value*> inner_;
};

void drop_operands(jit::Node* node) {
  node->removeAllInputs();
  while (!node->blocks().empty()) node->eraseBlock(0);
}

struct BlockSteps {
  jit::Block* block;
  std::vector<Step> steps;
};

void rewrite(const BlockSteps& plan, const Roles& roles, const FuseOptions& options) {
  jit::Node* end = plan.block->return_node();
  std::vector<Extraction> groups;
  for (const Step& step : plan.steps) {
    if (step.is_group) {
      groups.emplace_back(step, roles, options).group()->insertBefore(end);
    } else {
      step.nodes.front()->moveBefore(end);
    }
  }
  for (const Step& step : plan.steps) {
    if (step.is_group) std::ranges::for_each(step.nodes, drop_operands);
  }
  // Whatever was copied into the groups goes, unless a node outside them needs it too.
  for (const Step& step : plan.steps | std::views::reverse) {
    if (!step.is_group) {
      jit::Node* node = step.nodes.front();
      if (roles[node].copied && !node->hasUses()) {
        node->destroy();
      } else if (node->kind() == c10::prim::Loop) {
        fence_loop(node);
      }
      continue;
    }
    groups.back().replace(step);
    groups.pop_back();
  }
}

at::Tensor lasting_copy(const at::Tensor& tensor, c10::Device device) {
  const LastingMode lasting;
  return tensor.to(device, tensor.scalar_type(), false, true);
}

IValue constant_in(const jit::Value* value) { return jit::toIValue(value).value_or(IValue()); }

// A frozen constant that is only ever moved to a GPU is put there once.
void upload_constants(jit::Graph& graph, const FuseOptions& options) {
  for_each_node(graph.block(), [&](jit::Node* node) {
    const std::optional<c10::Device> target = upload_target(node);
    if (!target || !target->has_index() || node->input(0)->uses().size() > 1) return;
    if (options.live.hold(constant_in(node->input(0)))) return;
    jit::Node* constant = node->input(0)->node();
    constant->t_(c10::attr::value, lasting_copy(constant->t(c10::attr::value), *target));
    constant->output()->inferTypeFrom(constant->t(c10::attr::value));
    // Each call still gets a tensor of its own.
    const jit::WithInsertPoint before(node);
    node->replaceInput(node->schema().argumentIndexWithName("copy").value(),
                       graph.insertConstant(true));
  });
}

// A group sees only its own nodes, so the whole graph's knowledge is left on the constants.
void flag_constants(jit::Graph& graph, const Effects& effects, const FuseOptions& options) {
  // The caller of a lowered model may write to what is returned.
  Storages live = options.live;
  if (options.frozen && options.pinned) {
    for (const jit::Value* root : result_roots(graph)) live.add(constant_in(root));
  }
  for_each_node(graph.block(), [&](jit::Node* node) {
    if (node->kind() != c10::prim::Constant) return;
    // A frozen module shares its packed objects, and so their biases, with the one that it was
    // given.
    const c10::Type& type = *node->output()->type();
    const bool is_weight = holds_tensor(type) || (options.pinned && holds_packed(type));
    if (!is_weight || effects.is_written(node->output()) || live.hold(constant_in(node->output())))
      return;
    node->i_(options.frozen ? kFrozen : kReadOnly, 1);
    if (options.frozen && !options.pinned) own_frozen_constant(node);
  });
}

// Scripted recurrent layers list their packed weights one by one, and a group takes no list that
// is changed.
void settle_packed_lists(const std::shared_ptr<jit::Graph>& graph) {
  bool found = false;
  for_each_node(graph->block(), [&](const jit::Node* node) {
    found |= node->kind() == c10::aten::append && holds_packed(*node->output()->type());
  });
  if (found) jit::RemoveListMutation(graph);
}

}  // namespace

std::vector<Leftover> fuse(const std::shared_ptr<jit::Graph>& graph, const FuseOptions& options) {
  if (options.frozen) upload_constants(*graph, options);
  settle_packed_lists(graph);
  const Effects effects(graph);
  Roles roles(*graph, effects, options);
  if (options.depth == 0) flag_constants(*graph, effects, options);

  // Every block is divided before any is changed, because the analyses describe the graph as it is.
  std::vector<BlockSteps> plans{{graph->block()}};
  std::vector<Leftover> leftovers;
  for (size_t i = 0; i < plans.size(); ++i) {
    jit::Block* block = plans[i].block;
    plans[i].steps = partition(block, roles, effects, options);
    for (jit::Node* node : block->nodes()) {
      if (roles[node].fusible()) continue;
      for (jit::Block* inner : node->blocks()) plans.push_back({inner});
      if (is_tensor_operator(node)) {
        leftovers.push_back(
            {operator_name(node), roles[node].reason, source_line(node), module_path(node)});
      }
    }
  }
  for (const BlockSteps& plan : plans | std::views::reverse) rewrite(plan, roles, options);
  return leftovers;
}

bool is_node_supported(const jit::Node* node) {
  if (speaks_of_tensors(node)) return why_unsupported(node).empty();
  return node->kind() == c10::prim::Constant || node->kind() == c10::prim::GetAttr ||
         is_bookkeeping(node);
}

GroupContext context_of(const jit::Node* group) {
  if (!group->hasAttribute(kContext)) return {};
  return c10::static_intrusive_pointer_cast<HeldContext>(group->ival(kContext).toCapsule())
      ->context;
}

void set_context(jit::Node* group, GroupContext context) {
  group->ival_(kContext,
               IValue::make_capsule(c10::make_intrusive<HeldContext>(std::move(context))));
}

}  // namespace glow::fusion
