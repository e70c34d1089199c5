#include "torch_glow/passes/passes.h"

namespace glow {

Graph remove_dead_nodes(Graph graph) {
  std::vector<bool> live(graph.size());
  for (const Output& output : graph.outputs) live[output.node] = true;
  for (NodeId check : graph.checks) live[check] = true;
  for (NodeId id = graph.size(); id-- > 0;) {
    if (!live[id]) continue;
    for (NodeId operand : graph[id].operands) live[operand] = true;
  }

  std::vector<NodeId> ids(graph.size());
  NodeId count = 0;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (!live[id]) continue;
    if (count != id) graph.nodes[count] = std::move(graph.nodes[id]);
    for (NodeId& operand : graph.nodes[count].operands) operand = ids[operand];
    ids[id] = count++;
  }
  graph.nodes.resize(count);
  for (Output& output : graph.outputs) output.node = ids[output.node];
  for (NodeId& check : graph.checks) check = ids[check];
  return graph;
}

}  // namespace glow
