// How a product is divided among clusters, blocks and warps.
#pragma once

#include "backends/cuda/codegen/source.h"

namespace glow::cuda {

struct Extents {
  int64_t batches = 1, rows = 1, columns = 1, depth = 1;

  double multiplications() const {
    return static_cast<double>(batches * rows * columns) * static_cast<double>(depth);
  }
};

enum class Arithmetic : uint8_t {
  Plain,   // Multiply-adds.
  Tensor,  // Tensor cores, on half operands or on floats that are rounded to TF32.
  Split,   // Floats as two TF32 numbers each, in three products on tensor cores.
};

struct ProductForm {
  Extents extents;
  DType dtype = DType::F32;  // The operands'.
  Arithmetic arithmetic = Arithmetic::Plain;
  bool right_by_depth = false;  // The right operand is contiguous along the columns.
};

struct Tiling {
  int64_t rows = 16, columns = 16;            // Of a block's tile.
  int64_t warp_rows = 16, warp_columns = 16;  // Of a warp's.
  // So many warps, in each of so many blocks of a cluster, share the depth of a tile.
  int64_t depth_warps = 1, cluster = 1;
  // Shared memory holds a ring of so many stages of this depth.
  int64_t stage_depth = 0, ring = 1;

  int64_t warps() const { return rows / warp_rows * (columns / warp_columns) * depth_warps; }
  int64_t blocks(const Extents& extents) const;
  // In elements, with the padding against bank conflicts.
  int64_t stage_size(const ProductForm& form) const;
  int64_t shared_bytes(const ProductForm& form) const;
};

// The padding of a row of sums, and of a right operand that lies by depth.
inline constexpr int64_t kColumnPadding = 8;

// The one that a model of the GPU expects to be fastest.
Tiling choose_tiling(const ProductForm& form, int multiprocessors, bool has_clusters);

}  // namespace glow::cuda
