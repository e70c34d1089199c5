#include <array>

#include "torch_glow/ir/movement.h"
#include "torch_glow/ir/rewrite.h"
#include "torch_glow/kernels/coordinates.h"
#include "torch_glow/kernels/layouts.h"
#include "torch_glow/kernels/loop_order.h"
#include "torch_glow/passes/passes.h"
#include "torch_glow/passes/weights.h"

namespace glow {
namespace {

// A depthwise tile unrolls a row of its window, and steps through each column that it spans.
constexpr int64_t kMostUnrolledTaps = 32, kMostUnrolledSpan = 512;
// A GPU has kernels for thin products, but a few long sums have to be split as reductions are.
constexpr int64_t kFewGpuSums = 128, kLongGpuSum = 1 << 16;
// A row that meets this many is stored, or else each would compute it again. With a layer norm in
// its loop, GPT-2's last product takes a third longer.
constexpr int64_t kManyColumns = 256;
// With more taps than these, storing a padded and widened image costs less than it saves them.
constexpr int64_t kFewTaps = 9;
// From this many on, a depthwise convolution of many channels is worth putting them last and back:
// 1.5 times as fast on one Zen 5 core. Smaller windows lose that in the copies on two.
constexpr int64_t kManyTaps = 169;
// Backends sum more terms than these in double, so a planar convolution's channels go in parts.
constexpr int64_t kLongestSum = 512, kMostParts = 8;
// So many rows go through a matrix together, in less time than it takes to pack it.
constexpr int64_t kFewRows = 6;
// From this depth on, multiplying pairs in place is faster even for one row.
constexpr int64_t kLeastPairedDepth = 64;
// Batches of matrices with no more columns or depth than this.
constexpr int64_t kTinyColumns = 4, kTinyDepth = 8;

// [N, G, O, positions..., C, window...], summed over the last axes.
Value planar_conv(const op::Conv& conv, const std::vector<Value>& operands,
                  const TensorType& result) {
  Value x = cast(operands[0], result.dtype);
  const Value weights = operands[1];
  const Shape filters = weights.shape();
  const auto [before, after] = padding_of(conv);
  x = operands.size() > 2
          ? x.builder->add(op::Pad{before, after}, {x, cast(operands[2], result.dtype)})
          : pad(x, before, after, 0.0);
  // Many filters would each test for the padding.
  const int64_t window = numel(filters) / (filters[0] * filters[1] * filters[2]);
  if (filters[1] > 1 || window > kFewTaps) x = x.builder->add(op::Layout{all_axes(x.rank())}, {x});

  const int64_t spatial = x.rank() - 2;
  op::Reindex taps{{result.shape[0], filters[0], filters[1]},
                   Shape(x.rank()),
                   {{0, 0, 1}, {1, 1, filters[2]}, {3 + spatial, 1, 1}}};
  taps.shape.insert(taps.shape.end(), result.shape.begin() + 2, result.shape.end());
  taps.shape.insert(taps.shape.end(), filters.begin() + 2, filters.end());
  Axes folded{3 + spatial};
  for (int64_t i = 0; i < spatial; ++i) {
    folded.push_back(4 + spatial + i);
    taps.terms.insert(taps.terms.end(),
                      {{3 + i, 2 + i, conv.stride[i]}, {folded.back(), 2 + i, conv.dilation[i]}});
  }
  Shape spread = filters;
  spread.insert(spread.begin() + 2, spatial, 1);
  Value factors = cast(weights, result.dtype);
  if (weights.dtype() != result.dtype)
    factors = x.builder->add(op::Layout{all_axes(weights.rank())}, {factors});
  const std::array both{x.builder->add(taps, {x}), reshape(factors, spread)};
  const int64_t wanted = ceil_div(filters[2], std::max<int64_t>(1, kLongestSum / window));
  const int64_t part = ceil_div(filters[2], wanted > kMostParts ? 1 : wanted);
  std::optional<Value> total;
  for (int64_t first = 0; first < filters[2]; first += part) {
    const auto channels = [&](Value all) {
      return slice(all, all.rank() - 1 - spatial, first, std::min(part, filters[2] - first));
    };
    const Value sum = reduce(ScalarOp::Add, channels(both[0]) * channels(both[1]), folded);
    total = total ? *total + sum : sum;
  }
  return reshape(total.value(), result.shape);
}

// Whether vectors had better run along the rows of an input that has them in one piece, since a
// group's few filters are not worth putting its channels last and back.
bool is_faster_planar(const Node& conv, const std::vector<Value>& operands,
                      const PassOptions& options) {
  const int64_t panel = options.panel_bytes / size_of(conv.type.dtype),
                width = conv.type.shape.back();
  const Shape filters = operands[1].shape();
  if (4 * filters[1] > 3 * panel || 4 * width < panel) return false;
  if (has_narrow_groups(filters, panel)) {
    const bool suits_channels = filters[0] * filters[1] >= 2 * panel &&
                                numel(filters) >= kManyTaps * filters[0] * filters[1] * filters[2];
    return 2 * filters[1] <= panel && width >= panel && !suits_channels;
  }
  // Cycles for one group at one pixel, fitted to 30 layers on Zen 5.
  const auto real = [](int64_t count) { return static_cast<double>(count); };
  const double depth = real(numel(filters) / (filters[0] * filters[1]));
  const double vectors = real(ceil_div(width, vector_width(panel / 2, width))) / real(width);
  // Integers have no multiply-add of that width, so a term takes two instructions.
  const double per_term = is_integer_product(conv) ? 1.5 : 0.75;
  const double planar = real(filters[1]) * vectors * (per_term * depth + 4);
  const double at_once = is_integer_product(conv) ? 4
                         : multiplies_pairs(conv, operands, options)
                             ? real(filters[2]) / real(ceil_div(filters[2], 2))
                             : 1;
  const double tiles =
      depth / at_once * std::max(0.4, 0.27 * real(ceil_div(4 * filters[1], panel))) +
      0.5 * real(filters[2]) + 24;
  return planar < tiles;
}

// Of a matmul whose second operand may change. Beyond these, tiles are faster.
int64_t most_expanded_rows(const Graph& graph, Layouts& layouts, const Node& product,
                           const std::vector<Value>& operands, const PassOptions& options) {
  const NodeId right = product.operands[1];
  const auto view = as_strided(graph, right, layouts.strides(base_of(graph, right)));
  if (!view || operands[1].dtype() == DType::F32) return 1;
  const bool has_rows = view->strides.back() == 1;
  const Shape shape = operands[1].shape();
  if (multiplies_pairs(product, operands, options) && shape.end()[-2] >= kLeastPairedDepth &&
      (has_rows ? shape.back() >= kManyColumns : view->strides.end()[-2] == 1)) {
    return 0;
  }
  return has_rows ? kFewRows : 1;
}

}  // namespace

Graph expand_thin_products(const Graph& graph, const PassOptions& options) {
  Layouts layouts(graph);
  const std::vector<Binding> bindings = node_bindings(graph);
  return rewrite(
      graph, [&](Builder&, NodeId id, const std::vector<Value>& operands) -> std::optional<Value> {
        const Node& node = graph[id];
        if (const auto* conv = node.as<op::Conv>(); conv != nullptr && !options.for_gpu) {
          const int64_t panel = options.panel_bytes / size_of(node.type.dtype);
          const bool planar = conv->stride.back() == 1 &&
                              layouts.strides(node.operands[0]).back() == 1 &&
                              is_faster_planar(node, operands, options);
          const Shape filters = operands[1].shape();
          const int64_t span = 8 * conv->stride.back() + filters.back() * conv->dilation.back();
          if (!planar && !(has_narrow_groups(filters, panel) &&
                           (filters.back() > kMostUnrolledTaps || span > kMostUnrolledSpan)))
            return std::nullopt;
          return planar_conv(*conv, operands, node.type);
        }
        if (!node.is<op::MatMul>()) return std::nullopt;
        const int64_t rank = node.type.rank();
        const int64_t rows = node.type.shape[rank - 2], columns = node.type.shape[rank - 1];
        // Packing an operand, or hashing a live one, reads it once more than the product does.
        const bool read_once = bindings[node.operands[1]] != Binding::Frozen &&
                               rows <= most_expanded_rows(graph, layouts, node, operands, options);
        const bool is_long =
            numel(node.type.shape) < kFewGpuSums && operands[0].shape().back() >= kLongGpuSum;
        const Shape right = operands[1].shape();
        const bool is_tiny = columns <= kTinyColumns && right[rank - 2] <= kTinyDepth &&
                             numel(right) > right[rank - 2] * columns;
        if (options.for_gpu ? !is_long : columns > 1 && !read_once && !is_tiny) return std::nullopt;

        Value a = cast(operands[0], node.type.dtype);
        if (!options.for_gpu && columns >= kManyColumns &&
            (a != operands[0] || !graph[base_of(graph, node.operands[0])].is<op::Input>()))
          a = a.builder->add(op::Layout{all_axes(rank)}, {a});
        a = unsqueeze(a, rank);
        const Value b = unsqueeze(cast(operands[1], node.type.dtype), rank - 2);
        return reshape(reduce(ScalarOp::Add, a * b, {rank - 1}), node.type.shape);
      });
}

}  // namespace glow
