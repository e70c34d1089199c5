#include <algorithm>

#include "torch_glow/ir/rewrite.h"
#include "torch_glow/kernels/coordinates.h"
#include "torch_glow/kernels/grouping.h"
#include "torch_glow/passes/passes.h"
#include "torch_glow/passes/weights.h"

namespace glow {
namespace {

// A gather that reads more of its source than this share may as well find it in memory.
constexpr int64_t kLeastRatio = 16;
constexpr int kMostMaps = 8;

// Through maps of one large operand, which then has to be in memory in the place of their result.
Value gathered(const op::Gather& gather, std::vector<Value> operands, int maps) {
  const Node source = operands[0].node();
  Builder& builder = *operands[0].builder;
  if (const auto* fill = source.as<op::Fill>())
    return builder.add(op::Fill{{source.type.dtype, operands[1].shape()}, fill->value});
  int large = 0;
  bool is_epilogue = false;
  for (NodeId operand : source.operands) {
    const Node& base = builder.graph()[base_of(builder.graph(), operand)];
    large += !base.is<op::Fill>() && numel(base.type.shape) >= numel(source.type.shape) ? 1 : 0;
    is_epilogue |= is_anchor(base);
  }
  if (!source.is<op::Map>() || maps == 0 || large != 1 || is_epilogue)
    return builder.add(gather, operands);
  std::vector<Value> parts;
  for (NodeId operand : source.operands) {
    operands[0] = {&builder, operand};
    parts.push_back(gathered(gather, operands, maps - 1));
  }
  return builder.add(source.op, parts);
}

}  // namespace

Graph gather_first(const Graph& graph, const PassOptions&) {
  const std::vector<Binding> bindings = node_bindings(graph);
  const auto gains = [&](const Node& node) {
    if (!node.is<op::Gather>() || node.operands.size() < 2) return false;
    const NodeId source = node.operands[0];
    return graph[source].is<op::Map>() && bindings[source] == Binding::Activation &&
           numel(node.type.shape) * kLeastRatio <= numel(graph[source].type.shape) &&
           std::ranges::count(graph.outputs, source, &Output::node) == 0;
  };
  if (std::ranges::none_of(graph.nodes, gains)) return graph;
  return rewrite(
      graph, [&](Builder&, NodeId id, const std::vector<Value>& operands) -> std::optional<Value> {
        if (!gains(graph[id])) return std::nullopt;
        return gathered(*graph[id].as<op::Gather>(), operands, kMostMaps);
      });
}

}  // namespace glow
