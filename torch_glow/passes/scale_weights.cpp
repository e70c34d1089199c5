#include "torch_glow/ir/movement.h"
#include "torch_glow/ir/rewrite.h"
#include "torch_glow/passes/passes.h"
#include "torch_glow/passes/weights.h"

namespace glow {
namespace {

// The scaled weights are packed on every call, and every core then reads all of them.
constexpr int64_t kLeastPixelsPerFilter = 4;

}  // namespace

Graph scale_weights(const Graph& graph, const PassOptions& options) {
  if (options.for_gpu) return graph;
  const std::vector<int> uses = use_counts(graph);
  return rewrite(
      graph,
      [&](Builder& builder, NodeId id, const std::vector<Value>& operands) -> std::optional<Value> {
        const Node& node = graph[id];
        if (!node.is<op::Conv>() || !graph[node.operands[0]].is_map(ScalarOp::Mul) ||
            uses[node.operands[0]] != 1) {
          return std::nullopt;
        }
        const Value product = operands[0], weights = operands[1];
        const int64_t filters = node.type.shape[1], channels = product.extent(1);
        const op::Conv& conv = *node.as<op::Conv>();
        // Padding would meet an infinite scale, which it does not otherwise.
        const Shape none(conv.stride.size());
        if (!is_float(weights.dtype()) || weights.dtype() != product.dtype() ||
            weights.extent(0) != 1 || numel(weights.shape()) != filters * channels ||
            conv.pad_before != none || conv.pad_after != none ||
            numel(node.type.shape) < kLeastPixelsPerFilter * filters * filters) {
          return std::nullopt;
        }
        for (size_t side : {0, 1}) {
          const std::optional<Value> scale = channel_vector(product.operand(side));
          if (!scale) continue;

          return builder.add(
              conv, {product.operand(1 - side), weights * along(*scale, 2, weights.rank())});
        }
        return std::nullopt;
      });
}

}  // namespace glow
