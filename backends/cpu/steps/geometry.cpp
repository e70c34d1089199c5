#include "backends/cpu/steps/geometry.h"

#include "torch_glow/passes/integer_panels.h"

namespace glow::cpu {
namespace {

bool has_bf16_pairs(const Kernel& kernel, const Target& target) {
  const TensorType &a = kernel.operands[0].type, &b = kernel.operands[1].type;
  return target.bf16_dot && a.dtype == DType::BF16 && b.dtype == DType::BF16 &&
         (kernel.anchor.value().is<op::MatMul>() || b.shape[2] % 2 == 0);
}

int64_t packed_bytes(const Target& target, DType weights, int64_t columns, int64_t depth) {
  return round_up(columns, target.panel(sum_type(weights))) * depth * size_of(weights);
}

// The depth of a tap, in the elements of the tiles.
int64_t tile_depth(const Kernel& kernel, const Target& target, int64_t depth) {
  if (has_bf16_pairs(kernel, target)) return ceil_div(depth, 2);
  return is_integer_product(kernel.anchor.value()) ? round_up(depth, kRunDepth) / kWordDepth
                                                   : depth;
}

Geometry matmul_geometry(const Kernel& kernel, const Target& target) {
  const Access &a = kernel.operands[0], &b = kernel.operands[1];
  const Shape& shape = kernel.anchor.value().type.shape;
  const Shape batch = batch_shape(shape);
  const int64_t rows = shape.end()[-2], columns = shape.back(),
                depth = tile_depth(kernel, target, a.type.shape.back());
  return {numel(batch),
          rows,
          columns,
          depth,
          Windows({{rows, rows, byte_stride(a, -2)}}),
          BatchOffsets(batch, a),
          b.strides
              ? BatchOffsets(batch, b)
              : BatchOffsets(batch, b,
                             packed_bytes(target, tile_weights(kernel, target), columns, depth)),
          rows,
          0};
}

// Each group is a batch.
Geometry conv_geometry(const Kernel& kernel, const Target& target) {
  const Access &x = kernel.operands[0], &weights = kernel.operands[1];
  const Shape& filters = weights.type.shape;
  const int64_t groups = filters[0], columns = filters[1];
  const int64_t rows = numel(kernel.anchor.value().type.shape) / (groups * columns);
  const Access by_group{0, {x.type.dtype, {groups, 1, 1}}, Strides{filters[2], 0, 0}};

  int64_t depth = filters[2];
  std::vector<Windows::Axis> axes = Windows::axes_of(kernel);
  depth *= axes.back().join_taps(depth * size_of(x.type.dtype));
  depth = tile_depth(kernel, target, depth);
  const Windows windows(axes);
  const int64_t group_bytes =
      packed_bytes(target, tile_weights(kernel, target), columns, windows.taps() * depth);
  return {groups,
          rows,
          columns,
          depth,
          windows,
          BatchOffsets({groups}, by_group),
          BatchOffsets({groups}, by_group, group_bytes),
          0,
          columns};
}

}  // namespace

DType tile_weights(const Kernel& kernel, const Target& target) {
  if (has_bf16_pairs(kernel, target)) return DType::F32;
  return is_integer_product(kernel.anchor.value()) ? DType::I32 : kernel.operands[1].type.dtype;
}

bool has_transposed_rows(const Kernel& kernel) {
  const Access& a = kernel.operands[0];
  return kernel.anchor.value().is<op::MatMul>() && a.type.shape.back() > 1 &&
         byte_stride(a, -1) != size_of(a.type.dtype);
}

bool is_in_panels(const Kernel& kernel, const Target& target) {
  const Access& b = kernel.operands[1];
  if (!b.strides || is_integer_product(kernel.anchor.value())) return true;
  if (has_bf16_pairs(kernel, target))
    return kernel.anchor.value().is<op::Conv>() || b.type.shape.end()[-2] <= 2;
  // Of weights in panels, only a single panel or a single row has strides.
  const bool is_conv = kernel.anchor.value().is<op::Conv>();
  const int64_t depth = is_conv ? 2 : b.type.rank() - 2, columns = is_conv ? 1 : depth + 1;
  const int64_t panel = target.panel(widened_type(b.type.dtype));
  return b.type.shape[depth] == 1 ||
         (b.type.shape[columns] <= panel && (*b.strides)[depth] == panel);
}

Geometry geometry_of(const Kernel& kernel, Jit& jit) {
  const bool is_conv = kernel.anchor.value().is<op::Conv>();
  Geometry geometry = (is_conv ? conv_geometry : matmul_geometry)(kernel, jit.target);
  geometry.form.bf16_pairs = has_bf16_pairs(kernel, jit.target);
  geometry.sums = sum_type(tile_weights(kernel, jit.target));
  geometry.odd =
      geometry.form.bf16_pairs && !is_conv && kernel.operands[0].type.shape.back() % 2 != 0;
  if (!is_in_panels(kernel, jit.target)) {
    const Access& b = kernel.operands[1];
    geometry.packer.emplace(jit, b, is_conv ? 2 : -2, is_conv ? 1 : -1, geometry.form.bf16_pairs);
    if (is_conv) geometry.b = BatchOffsets({geometry.batches}, b);
  }
  return geometry;
}

std::vector<DepthBlock> depth_blocks(int64_t taps, int64_t depth, int64_t most) {
  std::vector<DepthBlock> blocks;
  if (depth > most) {
    const int64_t length = round_up(ceil_div(depth, ceil_div(depth, most)), 16);
    for (int64_t tap = 0; tap < taps; ++tap) {
      for (int64_t k = 0; k < depth; k += length)
        blocks.push_back({{tap, tap + 1}, {k, std::min(depth, k + length)}});
    }
  } else {
    const int64_t count = ceil_div(taps, most / depth);
    for (int64_t i = 0; i < count; ++i) blocks.push_back({part_of(taps, count, i), {0, depth}});
  }
  return blocks;
}

}  // namespace glow::cpu
