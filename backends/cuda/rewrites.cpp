#include "backends/cuda/rewrites.h"

#include <limits>

#include "backends/cuda/expand_bags.h"
#include "backends/cuda/steps/step.h"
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

// cuBLASLt cannot fuse the rounding that follows a half product, so its epilogue would be a kernel
// of its own. With the sums held in memory, that work joins the kernel that needs it instead.
std::optional<Value> with_sums_held(const std::vector<Value>& operands) {
  if (!is_half(operands[0].dtype())) return std::nullopt;
  const Value sums = matmul(operands[0], operands[1]);
  const Shape shape = sums.shape();
  if (numel(shape) == 0 ||
      !is_for_library({1, numel(shape) / shape.back(), shape.back(), operands[0].shape().back()}))
    return sums;
  return sums.builder->add(op::Layout{all_axes(sums.rank())}, {sums});
}

}  // namespace

Graph adapt_to_gpu(Graph graph, const Features& features) {
  for (Node& node : graph.nodes) {
    auto* input = std::get_if<op::Input>(&node.op);
    if (input != nullptr && input->binding == Binding::Live) input->binding = Binding::Activation;
  }
  return rewrite(
      graph, [&](Builder&, NodeId id, const std::vector<Value>& operands) -> std::optional<Value> {
        if (graph[id].is<op::MatMul>() && features.libraries) return with_sums_held(operands);
        if (const auto* sum = graph[id].as<op::BagSum>()) return expand_bags(*sum, operands);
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
