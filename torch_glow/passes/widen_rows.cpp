#include "torch_glow/ir/rewrite.h"
#include "torch_glow/passes/passes.h"

namespace glow {

Graph widen_rows(const Graph& graph, const PassOptions& options) {
  if (options.for_gpu) return graph;
  return rewrite(
      graph, [&](Builder& builder, NodeId id, std::vector<Value> operands) -> std::optional<Value> {
        const Node& node = graph[id];
        if (!node.is<op::MatMul, op::Conv>() || !is_half(operands[0].dtype()) ||
            !graph[node.operands[0]].is_map(ScalarOp::Cast) ||
            multiplies_pairs(node, operands, options)) {
          return std::nullopt;
        }
        operands[0] = cast(operands[0], DType::F32);
        return builder.add(node.op, operands);
      });
}

}  // namespace glow
