// The two ways to sum a block of a convolution's weight gradient over some of the pixels.
#pragma once

#include <array>
#include <span>

#include "backends/cpu/codegen/outer_function.h"
#include "backends/cpu/steps/windows.h"

namespace glow::cpu {

// A few vectors of one group's filters, or of a depthwise convolution's channels.
struct FilterBlock {
  const std::byte* input = nullptr;     // At the first channel that the filters read.
  const std::byte* gradient = nullptr;  // At the first filter.
  int64_t filters = 0;
  std::byte* sums = nullptr;  // [window..., C, vectors]
  std::byte* scratch = nullptr;
};

// Sums of outer products for any number of rows, in register tiles.
class OuterProducts {
 public:
  OuterProducts(Jit& jit, int64_t rows, int vectors, bool depthwise);
  // Each tile prefetches `ahead_step` further on than the one before, and moves the stream on.
  void operator()(OuterArguments& arguments, int64_t ahead_step) const;
  int64_t tiles() const { return tiles_; }

 private:
  int64_t rows_, tiles_, row_bytes_;
  bool depthwise_;
  std::array<Function<OuterArguments>, 2> functions_;  // For the shorter tiles and the taller.
};

class DirectSums {
 public:
  DirectSums(const Kernel& kernel, Jit& jit, int vectors, bool depthwise);

  // Adds to the sums of neighbouring blocks if `resume`, and otherwise sets them.
  void operator()(std::span<const FilterBlock> blocks, Range pixels, bool resume) const;

  int64_t pixels = 0;  // Of the gradient, in all images.
  int64_t most_pixels = 0, scratch_bytes = 0, cycles_per_pixel = 0;

 private:
  // Taps that lie side by side in memory count as one with more channels.
  struct Taps {
    Windows windows;
    int64_t channels = 0;
  };
  static Taps taps_of(const Kernel& kernel, bool depthwise);

  bool depthwise_;
  int64_t row_bytes_, input_stride_, gradient_stride_;  // The last two are between pixels.
  Taps taps_;
  Windows results_;
  std::vector<std::byte> padding_;
  OuterProducts products_;
};

// For 3x3 windows. The input and the gradient go into Winograd's domain a tile at a time, and their
// products, summed over a chunk of tiles, come back by the transpose of the weights' transform.
class WinogradSums {
 public:
  WinogradSums(const Kernel& kernel, Jit& jit, int vectors);

  // Sets the block's sums from these chunks of tiles.
  void operator()(const FilterBlock& block, Range chunks, const DirectSums& direct) const;

  int64_t chunks = 0, scratch_bytes = 0, cycles = 0;

 private:
  void locate_inputs(const FilterBlock& block, Range tiles) const;
  void add_chunk(const FilterBlock& block, Range tiles, Range next, float* magnitudes) const;
  bool is_sound(const float* magnitudes) const;
  void add_directly(const FilterBlock& block, Range tiles, const DirectSums& direct) const;

  Shape result_, tile_;
  int64_t points_, channels_, down_, across_, tiles_, lanes_, row_bytes_;
  Windows inputs_, gradients_;
  std::vector<std::byte> padding_;
  Function<WinogradInputArguments> transform_input_, transform_gradient_;
  Function<WinogradTapsArguments> add_to_taps_;
  OuterProducts products_;
  // From one point to the next, and where each tensor starts in the scratch memory.
  struct Points {
    int64_t stride = 0, start = 0;
  } transformed_gradient_, transformed_input_, sums_;
  int64_t tables_start_ = 0, most_tiles_ = 0;
};

}  // namespace glow::cpu
