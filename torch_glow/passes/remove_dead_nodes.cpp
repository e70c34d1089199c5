#include "torch_glow/passes/passes.h"

namespace glow {

Graph remove_dead_nodes(const Graph& graph, const PassOptions&) {
  std::vector<bool> live(graph.size());
  for (const Output& output : graph.outputs) live[output.node] = true;
  for (NodeId check : graph.checks) live[check] = true;
  for (NodeId id = graph.size(); id-- > 0;) {
    if (!live[id]) continue;
    for (NodeId operand : graph[id].operands) live[operand] = true;
  }

  Graph result{{}, graph.outputs, graph.checks};
  std::vector<NodeId> ids(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (!live[id]) continue;
    ids[id] = result.size();
    for (NodeId& operand : result.nodes.emplace_back(graph[id]).operands) operand = ids[operand];
  }
  for (Output& output : result.outputs) output.node = ids[output.node];
  for (NodeId& check : result.checks) check = ids[check];
  return result;
}

}  // namespace glow
