#include <algorithm>

#include "torch_glow/ir/rewrite.h"
#include "torch_glow/passes/passes.h"

namespace glow {

Graph remove_empty_tensors(const Graph& graph, const PassOptions&) {
  const auto is_empty = [](Value value) { return numel(value.node().type.shape) == 0; };
  return rewrite(
      graph,
      [&](Builder& builder, NodeId id, const std::vector<Value>& operands) -> std::optional<Value> {
        const Node& node = graph[id];
        const auto zeros = [&] {
          return builder.fill(int64_t{0}, node.type.dtype, node.type.shape);
        };
        if (numel(node.type.shape) == 0) return zeros();
        if (std::ranges::none_of(operands, is_empty)) return std::nullopt;

        if (const auto* reduce = node.as<op::Reduce>()) {
          return builder.add(op::Fill{node.type, identity(reduce->combine, node.type.dtype)});
        }
        if (const auto* joined = node.as<op::Concat>()) {
          std::vector<Value> parts = operands;
          std::erase_if(parts, is_empty);
          return concat(parts, joined->axis);
        }
        if (node.is<op::Pad>()) return broadcast(operands[1], node.type.shape);
        if (node.is<op::Scatter>()) return operands[0];
        if (node.is<op::Attention>() && !is_empty(operands[2])) {
          // Queries and keys without features score 0, as a single feature of 0 does.
          std::vector<Value> widened = operands;
          for (Value* operand : {&widened[0], &widened[1]}) {
            Shape shape = operand->shape();
            shape.back() = 1;
            *operand = builder.fill(0.0, operand->dtype(), shape);
          }
          return builder.add(node.op, widened);
        }
        return zeros();  // A contraction without terms.
      });
}

}  // namespace glow
