#include "torch_glow/ir/composites.h"
#include "torch_glow/ir/rewrite.h"
#include "torch_glow/passes/passes.h"
#include "torch_glow/passes/weights.h"

namespace glow {

Graph fold_batch_norm(const Graph& graph, const PassOptions&) {
  const std::vector<int> uses = use_counts(graph);
  const std::vector<Binding> bindings = node_bindings(graph);
  const auto is_weight = [&](NodeId id) { return bindings[id] != Binding::Activation; };

  return rewrite(
      graph,
      [&](Builder& builder, NodeId id, const std::vector<Value>& operands) -> std::optional<Value> {
        const Node& node = graph[id];
        if (!node.is_map(ScalarOp::MulAdd) || !is_weight(node.operands[1]) ||
            !is_weight(node.operands[2])) {
          return std::nullopt;
        }
        NodeId source = node.operands[0];
        Value conv = operands[0];
        std::optional<Value> bias;
        if (graph[source].is_map(ScalarOp::Add) && uses[source] == 1 &&
            is_weight(graph[source].operands[1])) {
          bias = conv.operand(1);
          conv = conv.operand(0);
          source = graph[source].operands[0];
        }
        // Narrow weights are left as they were rounded, and some live ones where they are.
        if (!graph[source].is<op::Conv>() || uses[source] != 1 ||
            !is_weight(graph[source].operands[1]) || conv.operand(1).dtype() != conv.dtype() ||
            is_packed_as_it_goes(graph, bindings, graph[source])) {
          return std::nullopt;
        }
        const auto scale = channel_vector(operands[1]);
        auto shift = channel_vector(operands[2]);
        if (!scale || !shift) return std::nullopt;
        if (bias) {
          bias = channel_vector(*bias);
          if (!bias) return std::nullopt;
          shift = mul_add(*bias, *scale, *shift);
        }

        const Value weights = conv.operand(1);
        Shape filters(weights.rank(), 1);
        filters[0] = weights.extent(0);
        filters[1] = weights.extent(1);
        const Value scaled = weights * reshape(*scale, filters);
        builder.origin = graph[source].origin;
        const Value folded = builder.add(graph[source].op, {conv.operand(0), scaled});
        builder.origin = node.origin;
        return folded + per_channel(*shift, folded.rank());
      });
}

}  // namespace glow
