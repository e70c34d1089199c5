// Pruned F32 weights without their zeros.
#pragma once

#include <memory>
#include <vector>

#include "backends/cpu/steps/step.h"

namespace glow::cpu {

// How a matrix is cut into blocks of its depth and bands of its columns.
struct SparseShape {
  // Columns are paired within a band, by their number of weights. At 80% sparsity that leaves 2.5%
  // of padding, and a wider band saves little of it.
  static constexpr int64_t kBand = 64;

  SparseShape(const Target& target, int64_t depth, int64_t columns);

  Range block(int64_t i) const { return part_of(depth, blocks, i); }
  Range band(int64_t i) const { return {i * kBand, std::min(columns, (i + 1) * kBand)}; }

  int64_t depth, columns, blocks, bands;
};

// Each block of each band is a run of SparsePairs, each followed by its SparseEntries.
struct SparseMatrix {
  const std::byte* part(int64_t block, int64_t band) const {
    return data.get() + starts[block * shape.bands + band];
  }

  SparseShape shape;
  int64_t nonzeros = 0;
  std::vector<int64_t> starts;
  std::shared_ptr<std::byte> data;
};

// Sets the matrix's `nonzeros` and `starts`, and returns the bytes for its `data`. The weights are
// in panels.
std::vector<std::byte> pack_sparse(const Target& target, const float* panels, SparseMatrix& matrix);

}  // namespace glow::cpu
