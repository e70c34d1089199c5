// A register tile of a convolution's weight gradient: a sum of outer products, one for each pixel.
#pragma once

#include "backends/cpu/jit.h"

namespace glow::cpu {

struct OuterSpec {
  int rows = 1, vectors = 1;
  // Row r is then the vectors at the pixels of table r, and not the r-th element of each pixel.
  bool depthwise = false;
};

// All is F32.
struct OuterArguments {
  const std::byte* const* pixels = nullptr;  // `depth` in each table.
  int64_t offset = 0;                        // From each of those addresses.
  int64_t depth = 0;                         // At least 1.
  const std::byte* b = nullptr;              // [depth, vectors]
  std::byte* sums = nullptr;                 // [rows, vectors]
  int64_t resume = 0;                        // If not 0, what is stored is added to the sums.
  // For each pixel, one line is prefetched from this far after its address in another table, and
  // one from a stream that moves on by `stream_step`.
  const std::byte* const* ahead = nullptr;
  int64_t ahead_offset = 0;
  const std::byte* stream = nullptr;
  int64_t stream_step = 0;
};

Function<OuterArguments> outer_function(Jit& jit, const OuterSpec& spec);

}  // namespace glow::cpu
