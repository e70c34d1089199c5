#include <algorithm>
#include <cmath>

#include "torch_glow/ir/rewrite.h"
#include "torch_glow/kernels/winograd.h"
#include "torch_glow/passes/passes.h"
#include "torch_glow/passes/weights.h"

namespace glow {
namespace {

// What one core fetches from memory per cycle, when the weights of a whole model pass through it.
// Of 3 to 10, this gave the fastest ResNet-18 on Zen 3.
constexpr double kBytesPerCycle = 4;
// Cycles to transform one vector at one point of a tile, on the way in or out.
constexpr double kTransformCycles = 3;

struct Layer {
  double inputs = 0, outputs = 0, lanes = 0;
  double weight_bytes = 4;  // Until they are transformed.

  // For products of `rows` rows at each of `points` points, in core cycles.
  double cycles(double rows, double points, bool transformed) const {
    double compute = points * std::max(rows, 4.0) * (inputs + 4) * outputs / (2 * lanes);
    if (transformed) compute += points * rows * (inputs + outputs) / lanes * kTransformCycles;
    const double memory =
        points * inputs * outputs * (transformed ? 4 : weight_bytes) / kBytesPerCycle;
    return std::max(compute, memory) + std::min(compute, memory) / 4;
  }
};

// The cheapest tile, or none for the direct algorithm.
Shape choose_tile(const Shape& result, const TensorType& weights, int64_t lanes) {
  const Layer layer{static_cast<double>(weights.shape[2]),
                    static_cast<double>(round_up(result[1], 2 * lanes)), static_cast<double>(lanes),
                    static_cast<double>(size_of(weights.dtype))};
  Shape best;
  // A small gain is not worth the larger weights and errors.
  double least =
      0.85 * layer.cycles(static_cast<double>(result[0] * result[2] * result[3]), 9, false);
  for (const Shape& tile : {Shape{2, 2}, Shape{2, 4}, Shape{4, 2}, Shape{4, 4}}) {
    const int64_t tiles = result[0] * ceil_div(result[2], tile[0]) * ceil_div(result[3], tile[1]);
    const int64_t points = winograd_points(tile[0]) * winograd_points(tile[1]);
    const double cycles =
        layer.cycles(static_cast<double>(tiles), static_cast<double>(points), true);
    if (cycles < least) std::tie(best, least) = std::pair(tile, cycles);
  }
  return best;
}

// The tile that was first chosen for these weights.
Shape settled_tile(const Graph& graph, NodeId weights, Shape wanted, const PassOptions& options) {
  while (!graph[weights].operands.empty()) weights = graph[weights].operands[0];
  const auto* input = graph[weights].as<op::Input>();
  if (input == nullptr || options.tiles == nullptr) return wanted;
  return options.tiles->try_emplace(input->index, std::move(wanted)).first->second;
}

// In double, so that each transformed weight is rounded once.
Value transformed(Value weights, const Shape& tile) {
  const auto down = winograd_transforms(tile[0]).filter,
             across = winograd_transforms(tile[1]).filter;
  std::vector<double> factors;
  for (const auto& row : down) {
    for (const auto& column : across) {
      for (double a : row) {
        for (double b : column) factors.push_back(a * b);
      }
    }
  }
  Builder& builder = *weights.builder;
  const int64_t outputs = weights.extent(1), inputs = weights.extent(2),
                taps = kWinogradWindow * kWinogradWindow;
  const Value by_tap =
      builder.add(op::Layout{{3, 2, 1, 0}}, {reshape(weights, {outputs, inputs, 1, taps})});
  const Value table = builder.constant({DType::F64, {std::ssize(factors) / taps, taps}}, factors);
  // Weights of a few bits each, such as ones, are meant to give exact sums, which only the direct
  // form does. NaNs make the backend fall back on that.
  const Value low_bits = builder.add(op::Map{ScalarOp::Bitcast, DType::I32}, {by_tap}) &
                         builder.fill(int64_t{0xfffff}, DType::I32);
  const Value exact = eq(reduce(ScalarOp::Max, low_bits, all_axes(4)), 0);
  const Value sums =
      reduce(ScalarOp::Add, cast(by_tap, DType::F64) * where(exact, NAN, table), {3});
  return reshape(cast(sums, DType::F32),
                 {1, outputs, inputs, std::ssize(down), std::ssize(across)});
}

}  // namespace

Graph use_winograd(const Graph& graph, const PassOptions& options) {
  if (!options.winograd) return graph;
  const std::vector<Binding> bindings = node_bindings(graph);
  const int64_t lanes = options.panel_bytes / 8;
  return rewrite(
      graph,
      [&](Builder& builder, NodeId id, const std::vector<Value>& operands) -> std::optional<Value> {
        const Node& node = graph[id];
        const auto* conv = node.as<op::Conv>();
        if (conv == nullptr || conv->stride != Shape{1, 1} || conv->dilation != Shape{1, 1})
          return std::nullopt;
        const TensorType& weights = graph[node.operands[1]].type;
        const int64_t inputs = weights.shape[2];
        if (compute_type(weights.dtype) != DType::F32 ||
            weights.shape !=
                Shape{1, node.type.shape[1], inputs, kWinogradWindow, kWinogradWindow} ||
            operands[0].dtype() != DType::F32 || inputs < 2 * lanes ||
            bindings[node.operands[0]] != Binding::Activation ||
            bindings[node.operands[1]] == Binding::Activation) {
          return std::nullopt;
        }
        op::Conv fast = *conv;
        fast.tile = settled_tile(graph, node.operands[1],
                                 choose_tile(node.type.shape, weights, lanes), options);
        if (fast.tile.empty()) return std::nullopt;
        return builder.add(fast,
                           {operands[0], transformed(cast(operands[1], DType::F32), fast.tile)});
      });
}

}  // namespace glow
