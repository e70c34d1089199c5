#include "torch_glow/ir/rewrite.h"
#include "torch_glow/kernels/coordinates.h"
#include "torch_glow/kernels/layouts.h"
#include "torch_glow/passes/passes.h"
#include "torch_glow/passes/weights.h"

namespace glow {

Graph share_reshaped_copies(const Graph& graph, const PassOptions&) {
  Layouts layouts(graph);
  const std::vector<Binding> bindings = node_bindings(graph);
  const std::vector<int> uses = use_counts(graph);
  std::vector<bool> is_copied(graph.size());
  for (const Node& product : graph.nodes) {
    if (!product.is<op::MatMul>()) continue;
    for (const NodeId operand : product.operands) {
      if (bindings[operand] != Binding::Activation) continue;
      const Strides strides = layouts.strides(base_of(graph, operand));
      bool is_shared = false;
      for (NodeId id = operand; !as_strided(graph, id, strides); id = graph[id].operands[0]) {
        const NodeId source = graph[id].operands[0];
        is_shared |= uses[id] > 1 || uses[source] > 1;
        const bool repeats =
            numel(graph[source].type.shape) > numel(graph[base_of(graph, source)].type.shape);
        if (is_shared && !repeats && as_strided(graph, source, strides)) is_copied[source] = true;
      }
    }
  }
  return rewrite(
      graph,
      [&](Builder& builder, NodeId id, const std::vector<Value>& operands) -> std::optional<Value> {
        if (!is_copied[id]) return std::nullopt;
        const Value source = builder.add(graph[id].op, operands);
        return builder.add(op::Layout{all_axes(source.rank())}, {source});
      });
}

}  // namespace glow
