#include "torch_glow/passes/index_graph.h"

#include <map>
#include <ranges>

#include "torch_glow/ir/builder.h"
#include "torch_glow/kernels/coordinates.h"

namespace glow {

std::optional<Graph> index_graph(const Graph& graph, NodeId scatter, int64_t budget) {
  std::vector<NodeId> indices;
  for (const NodeId index : graph[scatter].operands | std::views::drop(2))
    indices.push_back(base_of(graph, index));
  std::map<NodeId, Value> needed;
  for (std::vector<NodeId> open = indices; !open.empty();) {
    const Node& node = graph[open.back()];
    const bool is_new = needed.try_emplace(open.back()).second;
    open.pop_back();
    if (!is_new) continue;
    budget -= numel(node.type.shape);
    if (budget < 0 || numel(node.type.shape) == 0 || is_float(node.type.dtype)) return std::nullopt;
    open.insert(open.end(), node.operands.begin(), node.operands.end());
  }

  Builder builder;
  for (auto& [id, value] : needed) {
    std::vector<Value> operands;
    for (const NodeId operand : graph[id].operands) operands.push_back(needed.at(operand));
    value = builder.add(graph[id].op, operands);
  }
  for (const NodeId index : indices) {
    const Value values = cast(needed.at(index), DType::I64);
    builder.output(values, contiguous_strides(values.shape()));
  }
  return builder.finish();
}

}  // namespace glow
