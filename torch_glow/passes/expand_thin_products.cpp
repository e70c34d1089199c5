#include "torch_glow/ir/rewrite.h"
#include "torch_glow/kernels/coordinates.h"
#include "torch_glow/kernels/layouts.h"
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

Value with_new_axis(Value x, int64_t axis) {
  Shape shape = x.shape();
  shape.insert(shape.begin() + axis, 1);
  return reshape(x, shape);
}

// [N, G, O, positions..., C, window...], summed over the last axes.
Value planar_conv(const op::Conv& conv, const std::vector<Value>& operands,
                  const TensorType& result) {
  Value x = cast(operands[0], result.dtype);
  const Value weights = operands[1];
  const Shape filters = weights.shape();
  Shape before{0, 0}, after{0, 0};
  before.insert(before.end(), conv.pad_before.begin(), conv.pad_before.end());
  after.insert(after.end(), conv.pad_after.begin(), conv.pad_after.end());
  x = operands.size() > 2
          ? x.builder->add(op::Pad{before, after}, {x, cast(operands[2], result.dtype)})
          : pad(x, before, after, 0.0);
  // Many filters would each test for the padding.
  if (filters[1] > 1) x = x.builder->add(op::Layout{all_axes(x.rank())}, {x});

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
  const Value products = x.builder->add(taps, {x}) * reshape(cast(weights, result.dtype), spread);
  return reshape(reduce(ScalarOp::Add, products, folded), result.shape);
}

}  // namespace

Graph expand_thin_products(const Graph& graph, const PassOptions& options) {
  Layouts layouts(graph);
  const std::vector<Binding> bindings = node_bindings(graph);
  return rewrite(
      graph, [&](Builder&, NodeId id, const std::vector<Value>& operands) -> std::optional<Value> {
        const Node& node = graph[id];
        if (const auto* conv = node.as<op::Conv>(); conv != nullptr && !options.for_gpu) {
          // Vectors run along the rows of an input that has them in one piece, when a group's few
          // filters are not worth putting its channels last and back.
          const int64_t panel = options.panel_bytes / size_of(node.type.dtype);
          const bool planar = 2 * operands[1].extent(1) <= panel &&
                              node.type.shape.back() >= panel && conv->stride.back() == 1 &&
                              layouts.strides(node.operands[0]).back() == 1 &&
                              operands[0].extent(1) > 1;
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
        const bool read_once = rows == 1 && bindings[node.operands[1]] != Binding::Frozen;
        const bool is_long =
            numel(node.type.shape) < kFewGpuSums && operands[0].shape().back() >= kLongGpuSum;
        if (options.for_gpu ? !is_long : columns > 1 && !read_once) return std::nullopt;

        Value a = cast(operands[0], node.type.dtype);
        if (!options.for_gpu && columns >= kManyColumns &&
            !graph[base_of(graph, node.operands[0])].is<op::Input>())
          a = a.builder->add(op::Layout{all_axes(rank)}, {a});
        a = with_new_axis(a, rank);
        const Value b = with_new_axis(cast(operands[1], node.type.dtype), rank - 2);
        return reshape(reduce(ScalarOp::Add, a * b, {rank - 1}), node.type.shape);
      });
}

}  // namespace glow
