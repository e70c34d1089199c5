#pragma once

#include <span>
#include <vector>

#include "backends/cpu/steps/step.h"

namespace glow::cpu {

// Finds where the taps of a sliding window lie in memory. Positions and taps are numbered in
// row-major order. A matmul's rows are the case of one axis and one tap.
class Windows {
 public:
  struct Axis {
    int64_t positions = 1;
    int64_t extent = 1, byte_stride = 0;  // Of the input.
    int64_t window = 1, stride = 1, dilation = 1, pad = 0;

    bool pads() const {
      return pad > 0 || (positions - 1) * stride + (window - 1) * dilation >= extent;
    }
    // Taps of `bytes` each that lie side by side in memory become one. Returns how many make one.
    int64_t join_taps(int64_t bytes) {
      return !pads() && dilation == 1 && byte_stride == bytes ? std::exchange(window, 1) : 1;
    }
    // Makes one position of each `tile` neighbours, with a window over all of theirs. For a stride
    // and a dilation of 1.
    void cut_into_tiles(int64_t tile) {
      positions = ceil_div(positions, tile);
      window += tile - 1;
      stride = tile;
    }
  };

  Windows() = default;
  explicit Windows(const std::vector<Axis>& axes);

  // The batch axis, and then each spatial axis.
  static std::vector<Axis> axes_of(const Kernel& convolution);
  static std::vector<Axis> axes_of(const op::Conv& conv, const Shape& window, const Access& input,
                                   const Shape& result);

  int64_t taps() const { return taps_; }
  // Whether some tap is outside the input.
  bool pads() const;
  // Sets table[tap * positions.size() + i], to `padding` where the tap is outside the input.
  void locate(const std::byte* input, const std::byte* padding, Range positions,
              const std::byte** table) const;

 private:
  void locate_run(const std::byte* input, const std::byte* padding, size_t axis, int64_t line,
                  int64_t lines, Range run, const std::byte**& table, int64_t table_stride) const;

  std::vector<Axis> axes_;
  int64_t taps_ = 1;
  // Without padding, each tap is this far from the first, and `axes_` have only that one.
  std::vector<int64_t> offsets_{0};
};

// Into the second-level cache, for pixels that lie too far apart for the processor to foresee.
inline void prefetch_all(std::span<const std::byte* const> pixels, int64_t bytes) {
  for (const std::byte* pixel : pixels) {
    for (int64_t line = 0; line < bytes; line += 64) __builtin_prefetch(pixel + line, 0, 2);
    asm volatile("");  // GCC drops a loop that only prefetches.
  }
}

}  // namespace glow::cpu
