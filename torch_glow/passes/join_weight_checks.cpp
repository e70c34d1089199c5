#include <optional>

#include "torch_glow/passes/passes.h"
#include "torch_glow/passes/weights.h"

namespace glow {

Graph join_weight_checks(const Graph& graph, const PassOptions&) {
  if (graph.checks.size() < 2) return graph;
  const std::vector<Binding> bindings = node_bindings(graph);
  Graph result = graph;
  result.checks.clear();
  std::optional<NodeId> all;
  const auto append = [&](Op op, std::vector<NodeId> operands) {
    result.nodes.push_back({std::move(op), std::move(operands), {DType::Bool, {}}});
    return result.size() - 1;
  };
  for (const NodeId check : graph.checks) {
    if (bindings[check] == Binding::Activation) {
      result.checks.push_back(check);
    } else {
      all = all ? append(op::Map{ScalarOp::And, DType::Bool}, {*all, check}) : check;
    }
  }
  // A check itself is never folded, so it only copies what is.
  if (all) result.checks.push_back(append(op::Layout{}, {*all}));
  return result;
}

}  // namespace glow
