#include "torch_glow/ir/movement.h"
#include "torch_glow/ir/rewrite.h"
#include "torch_glow/passes/passes.h"

namespace glow {
namespace {

// [G, O, N * positions] x [G, N * positions, window * C]
Value as_product(const op::WeightGradient& gradient, Value x, Value result, const Shape& shape) {
  const op::Conv& conv = gradient.conv;
  const int64_t spatial = x.rank() - 2, groups = shape[0], filters = shape[1], channels = shape[2];
  const auto [before, after] = padding_of(conv);

  op::Reindex taps{{groups, x.extent(0)},
                   Shape(x.rank()),
                   {{0, 1, channels}, {1, 0, 1}, {2 + 2 * spatial, 1, 1}}};
  Shape by_tap{groups, filters};
  Axes order{0, 1, 2 + spatial};
  for (int64_t i = 0; i < spatial; ++i) {
    taps.shape.push_back(result.extent(i + 2));
    taps.terms.insert(taps.terms.end(),
                      {{2 + i, 2 + i, conv.stride[i]}, {2 + spatial + i, 2 + i, conv.dilation[i]}});
    by_tap.push_back(gradient.window[i]);
    order.push_back(2 + i);
  }
  by_tap.push_back(channels);
  taps.shape.insert(taps.shape.end(), by_tap.begin() + 2, by_tap.end());

  const int64_t depth = numel(result.shape()) / (groups * filters);
  const Value patches = reshape(x.builder->add(taps, {pad(x, before, after, 0.0)}),
                                {groups, depth, numel(gradient.window) * channels});
  const Value rows = reshape(transpose(result, 0, 1), {groups, filters, depth});
  return permute(reshape(matmul(rows, patches), by_tap), order);
}

}  // namespace

Graph expand_weight_gradients(const Graph& graph, const PassOptions& options) {
  return rewrite(
      graph, [&](Builder&, NodeId id, const std::vector<Value>& operands) -> std::optional<Value> {
        const Node& node = graph[id];
        const auto* gradient = node.as<op::WeightGradient>();
        if (gradient == nullptr || (node.type.dtype == DType::F32 && !options.for_gpu))
          return std::nullopt;
        return as_product(*gradient, operands[0], operands[1], node.type.shape);
      });
}

}  // namespace glow
