// A matmul or a convolution as batches of rows times columns, summed over the depth of each tap.
#pragma once

#include "backends/cpu/steps/packer.h"
#include "backends/cpu/steps/tiles.h"
#include "backends/cpu/steps/windows.h"

namespace glow::cpu {

// Some of the taps, or a part of one.
struct DepthBlock {
  Range taps, depth;
  int64_t size() const { return taps.size() * depth.size(); }
};

struct Geometry {
  int64_t batches = 1, rows = 0, columns = 0, depth = 0;  // `depth` is that of one tap.
  Windows windows;
  BatchOffsets a, b;
  // Where each batch starts in the epilogue's loops.
  int64_t batch_rows = 0, batch_columns = 0;
  // For a B that is read in place, and not from panels.
  std::optional<Packer> packer;
  TileForm form;  // Never strided.
  DType sums = DType::F32;
  bool odd = false;  // Whether the last of its BF16 pairs has only its first number.

  // As in TileArguments, for a part of the depth.
  int64_t odd_end(Range part) const { return odd && part.end == depth ? 1 : 0; }
  int64_t whole_depth() const { return windows.taps() * depth; }
  int64_t start(const DepthBlock& block) const {
    return block.taps.begin * depth + block.depth.begin;
  }

  // Calls `visit(batch, tiles)` for even chunks of at most `most` tiles. `tiles` counts through all
  // batches, each of which has `count`.
  template <typename Visit>
  static void for_each_chunk(Range tiles, int64_t count, int64_t most, Visit visit) {
    for (int64_t tile = tiles.begin; tile < tiles.end;) {
      const int64_t first = tile % count;
      const int64_t left = std::min(count - first, tiles.end - tile);
      const int64_t taken = ceil_div(left, ceil_div(left, most));
      visit(tile / count, Range{first, first + taken});
      tile += taken;
    }
  }
};

// As in TileSpec.
DType tile_weights(const Kernel& kernel, const Target& target);
// Whether the rows of A lie side by side, which only the strided and the panel step can read.
bool has_transposed_rows(const Kernel& kernel);
// Whether B has been packed, or is read in place.
bool is_in_panels(const Kernel& kernel, const Target& target);
Geometry geometry_of(const Kernel& kernel, Jit& jit);
// Even blocks of at most `most` elements.
std::vector<DepthBlock> depth_blocks(int64_t taps, int64_t depth, int64_t most);

// Whether to read a matmul's operands with whatever strides they have.
bool suits_strided_step(const Kernel& kernel, const Geometry& shape, const Target& target);
std::unique_ptr<Step> make_strided_step(const Kernel& kernel, const StepContext& context,
                                        Geometry geometry);
bool suits_dot_step(const Geometry& shape, const Target& target);
std::unique_ptr<Step> make_dot_step(const Kernel& kernel, const StepContext& context,
                                    Geometry geometry);
bool pays_to_pair(const Kernel& kernel, const Geometry& shape, const Target& target);
// Whether to go through the weights a panel at a time, and not a block of many.
bool suits_panel_step(const Kernel& kernel, const Geometry& shape, const Target& target);
std::unique_ptr<Step> make_panel_step(const Kernel& kernel, const StepContext& context,
                                      Geometry geometry);

}  // namespace glow::cpu
