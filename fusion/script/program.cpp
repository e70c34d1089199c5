#include "fusion/script/program.h"

#include <ATen/core/grad_mode.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/passes/lower_tuples.h>

#include "fusion/journal.h"
#include "fusion/script/guard.h"
#include "fusion/script/interpreted.h"
#include "fusion/script/operator.h"
#include "fusion/script/snapshot.h"

namespace glow::fusion {

FusedGraph fused_copy(jit::Graph& source, const std::optional<IValue>& module,
                      SharedSettings settings, std::span<const at::Tensor> live) {
  std::shared_ptr<jit::Graph> graph = source.copy();
  jit::Inline(*graph);
  jit::LowerSimpleTuples(graph);
  if (!settings) {
    return {graph, fuse(graph, {.settings = std::make_shared<const Settings>(),
                                .kinds = std::vector<std::string>()})};
  }
  if (module) fold_attributes(graph, *module);
  settle_guards(*graph);
  return {graph, fuse(graph, {.settings = std::move(settings),
                              .pinned = true,
                              .frozen = true,
                              .live = Storages(live)})};
}

Program::Program(FusedGraph fused) {
  if (adopt_only_group(*fused.graph)) return;
  code_ = std::make_unique<Interpreted>(fused.graph, std::move(fused.leftovers));
}

Program::~Program() = default;

bool Program::adopt_only_group(jit::Graph& graph) {
  const jit::Node* group = *graph.nodes().begin();
  const jit::Node* last = graph.outputs()[0]->node();
  returns_tuple_ = last->kind() == c10::prim::TupleConstruct &&
                   !last->output()->type()->expectRef<c10::TupleType>().name();
  const jit::Node* end = returns_tuple_ ? last : graph.return_node();
  if (group->kind() != kFusionGroup || group->next() != end ||
      (returns_tuple_ && last->next() != graph.return_node())) {
    return false;
  }
  for (const jit::Value* result : end->inputs()) {
    results_.push_back(result->offset() + (result->node() == group ? graph.inputs().size() : 0));
  }
  for (const jit::Value* input : group->inputs()) group_inputs_.push_back(input->offset());
  group_ = make_group(group);
  return true;
}

template <typename Call>
IValue Program::call_group(std::span<const IValue> inputs, Call call) const {
  const at::NoGradGuard no_gradients;
  c10::SmallVector<const IValue*, 16> chosen;
  for (const size_t index : group_inputs_) chosen.push_back(&inputs[index]);
  Outputs outputs;
  if (!call(Inputs{chosen.data(), chosen.size()}, outputs)) return {};
  const auto result = [&](size_t index) -> IValue {
    return index < inputs.size() ? inputs[index] : outputs[index - inputs.size()];
  };
  if (!returns_tuple_) return result(results_[0]);
  std::vector<IValue> items;
  items.reserve(results_.size());
  for (const size_t index : results_) items.push_back(result(index));
  return c10::ivalue::Tuple::create(std::move(items));
}

IValue Program::run(std::span<const IValue> inputs, bool dry) const {
  if (code_) {
    const at::NoGradGuard no_gradients;
    jit::Stack stack(inputs.begin(), inputs.end());
    code_->run(stack);
    return std::move(stack.front());
  }
  return call_group(inputs, [&](Inputs chosen, Outputs& outputs) {
    group_->run(chosen, outputs, dry);
    return true;
  });
}

IValue Program::run_or_undo(std::span<const IValue> inputs,
                            std::span<const int64_t> written) const {
  if (written.empty()) return run(inputs, false);
  if (group_) {
    // Compiled code writes only once all its guards have passed.
    IValue result = call_group(inputs, [&](Inputs chosen, Outputs& outputs) {
      return group_->run_if_compiled(chosen, outputs);
    });
    if (!result.isNone()) return result;
  }
  std::vector<at::Tensor> tensors;
  for (const int64_t place : written) tensors.push_back(inputs[place].toTensor());
  Journal journal(std::move(tensors));
  try {
    return run(inputs, false);
  } catch (const std::exception&) {
    journal.undo();
    throw;
  }
}

}  // namespace glow::fusion
