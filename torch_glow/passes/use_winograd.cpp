#include <algorithm>
#include <cmath>
#include <functional>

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
// The same for weights, whose points seldom fit the second-level cache. Measured on Zen 5.
constexpr double kWeightCycles = 5;

// The cheapest tile, or none for the direct algorithm. `cycles` gets the rows and the points of the
// products, and whether their operands are transformed.
Shape choose_tile(const Shape& result, const std::function<double(double, double, bool)>& cycles) {
  Shape best;
  // A small gain is not worth the larger weights and errors.
  double least =
      0.85 * cycles(static_cast<double>(result[0] * result[2] * result[3]), kWinogradTaps, false);
  for (const Shape& tile : {Shape{2, 2}, Shape{2, 4}, Shape{4, 2}, Shape{4, 4}}) {
    const int64_t tiles = result[0] * ceil_div(result[2], tile[0]) * ceil_div(result[3], tile[1]);
    const int64_t points = winograd_points(tile[0]) * winograd_points(tile[1]);
    const double price = cycles(static_cast<double>(tiles), static_cast<double>(points), true);
    if (price < least) std::tie(best, least) = std::pair(tile, price);
  }
  return best;
}

// Estimates in core cycles, for products of `rows` rows at each of `points` points.
struct Layer {
  Layer(const TensorType& weights, int64_t lanes)
      : inputs(static_cast<double>(weights.shape[2])),
        outputs(static_cast<double>(round_up(weights.shape[1], 2 * lanes))),
        lanes(static_cast<double>(lanes)),
        weight_bytes(static_cast<double>(size_of(weights.dtype))) {}

  double compute(double rows, double points, bool transformed) const {
    const double transforms = transformed ? rows * (inputs + outputs) * kTransformCycles : 0;
    return points * (std::max(rows, 4.0) * (inputs + 4) * outputs / 2 + transforms) / lanes;
  }

  // Transformed weights are read from memory.
  double with_kept_weights(double rows, double points, bool transformed) const {
    const double work = compute(rows, points, transformed);
    const double memory =
        points * inputs * outputs * (transformed ? 4 : weight_bytes) / kBytesPerCycle;
    return std::max(work, memory) + std::min(work, memory) / 4;
  }

  // Weights, or their gradients, are transformed for each chunk of the rows.
  double with_changing_weights(double rows, double points, bool transformed) const {
    const double vectors = points * inputs * outputs / lanes * std::ceil(rows / kWinogradChunk);
    return compute(rows, points, transformed) + (transformed ? vectors * kWeightCycles : 0);
  }

  double inputs, outputs, lanes, weight_bytes;
};

bool suits(const op::Conv& conv, const TensorType& weights, int64_t lanes) {
  const Shape& shape = weights.shape;
  return conv.stride == Shape{1, 1} && conv.dilation == Shape{1, 1} &&
         compute_type(weights.dtype) == DType::F32 && shape[2] >= 2 * lanes &&
         shape == Shape{1, shape[1], shape[2], kWinogradWindow, kWinogradWindow};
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
  const int64_t outputs = weights.extent(1), inputs = weights.extent(2), taps = kWinogradTaps;
  const Value by_tap =
      builder.add(op::Layout{{3, 2, 1, 0}}, {reshape(weights, {outputs, inputs, 1, taps})});
  const Value table = builder.constant({DType::F64, {std::ssize(factors) / taps, taps}}, factors);
  // NaNs make the backend fall back on the direct form.
  const Value low_bits = builder.add(op::Map{ScalarOp::Bitcast, DType::I32}, {by_tap}) &
                         builder.fill(int64_t{kWinogradLowBits}, DType::I32);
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
        if (const auto* gradient = node.as<op::WeightGradient>()) {
          const Shape& filters = node.type.shape;
          if (!suits(gradient->conv, node.type, lanes) || filters[1] % lanes != 0 ||
              filters[2] % kWinogradSliver != 0) {
            return std::nullopt;
          }
          op::WeightGradient fast = *gradient;
          fast.conv.tile =
              choose_tile(operands[1].shape(),
                          std::bind_front(&Layer::with_changing_weights, Layer(node.type, lanes)));
          return builder.add(fast, operands);
        }
        const auto* conv = node.as<op::Conv>();
        if (conv == nullptr) return std::nullopt;
        const TensorType& weights = graph[node.operands[1]].type;
        if (!suits(*conv, weights, lanes) || operands[0].dtype() != DType::F32 ||
            bindings[node.operands[0]] != Binding::Activation) {
          return std::nullopt;
        }
        const bool changing = bindings[node.operands[1]] == Binding::Activation;
        op::Conv fast = *conv;
        fast.tile = choose_tile(
            node.type.shape,
            std::bind_front(changing ? &Layer::with_changing_weights : &Layer::with_kept_weights,
                            Layer(weights, lanes)));
        if (!changing) fast.tile = settled_tile(graph, node.operands[1], fast.tile, options);
        if (fast.tile.empty()) return std::nullopt;
        const Value wide = cast(operands[1], DType::F32);
        return builder.add(fast, {operands[0], changing ? wide : transformed(wide, fast.tile)});
      });
}

}  // namespace glow
