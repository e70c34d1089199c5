#include "backends/cuda/rewrites.h"

#include <limits>

#include "backends/cuda/codegen/kernels.h"
#include "torch_glow/aten/layers.h"
#include "torch_glow/ir/rewrite.h"

namespace glow::cuda {
namespace {

// From so many multiplications on, a library's products are expected to outweigh two more launches
// and the scores' way through memory. Scores above the second number are never held there.
constexpr double kLargeAttention = 1 << 28, kMostScores = 1 << 28;

Value in_products(const op::Attention& attention, const std::vector<Value>& operands) {
  const int64_t last = operands[0].rank() - 1;
  Value scores = matmul(operands[0], transpose(operands[1], last - 1, last)) * attention.scale;
  if (operands.size() > 3) scores = scores + operands[3];
  if (attention.causal) {
    Builder& builder = *scores.builder;
    const int64_t queries = scores.extent(last - 1);
    const Value seen =
        le(builder.iota(scores.extent(last)), reshape(builder.iota(queries), {queries, 1}));
    scores = where(seen, scores, -std::numeric_limits<double>::infinity());
  }
  return matmul(cast(aten::safe_softmax(scores, last), operands[2].dtype()), operands[2]);
}

}  // namespace

Graph adapt_to_gpu(Graph graph, const Features& features) {
  for (Node& node : graph.nodes) {
    auto* input = std::get_if<op::Input>(&node.op);
    if (input != nullptr && input->binding == Binding::Live) input->binding = Binding::Activation;
  }
  return rewrite(
      graph, [&](Builder&, NodeId id, const std::vector<Value>& operands) -> std::optional<Value> {
        const auto* attention = graph[id].as<op::Attention>();
        if (attention == nullptr || numel(graph[id].type.shape) == 0) return std::nullopt;
        const Shape keys = operands[1].shape(), &result = graph[id].type.shape;
        const int64_t rows = numel(result) / result.back();
        const double scores = static_cast<double>(rows) * static_cast<double>(keys.end()[-2]);
        const bool is_large =
            features.libraries && scores <= kMostScores &&
            scores * static_cast<double>(keys.back() + result.back()) >= kLargeAttention;
        if (!is_large && keys.back() <= kMostKeyWidth) return std::nullopt;
        return in_products(*attention, operands);
      });
}

}  // namespace glow::cuda
