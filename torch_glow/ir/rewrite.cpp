#include "torch_glow/ir/rewrite.h"

#include "torch_glow/ir/error.h"

namespace glow {

Graph rewrite(const Graph& graph, const Rewriter& rewriter) {
  Builder builder;
  std::vector<Value> values, operands;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    builder.origin = node.origin;
    operands.clear();
    for (NodeId operand : node.operands) operands.push_back(values[operand]);
    const std::optional<Value> replacement = rewriter(builder, id, operands);
    values.push_back(replacement ? *replacement : builder.add(node.op, operands));
    ensure(values.back().node().type == node.type, "a rewrite changed ", node.type, " to ",
           values.back().node().type);
  }
  for (NodeId check : graph.checks) builder.check(values[check]);
  for (const Output& output : graph.outputs) builder.output(values[output.node], output.strides);
  return builder.finish();
}

}  // namespace glow
