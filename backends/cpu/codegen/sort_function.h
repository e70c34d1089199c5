// The ranks of the elements of short lines, with a line in each lane.
#pragma once

#include "backends/cpu/jit.h"

namespace glow::cpu {

// The elements of one position in all the lines take this much.
inline constexpr int64_t kRankedBytes = 64;

// Both arrays are [length, lines]. An element's rank is its place in a stable sort, as an integer
// of the element's size. The elements are overwritten.
struct RankArguments {
  void *elements = nullptr, *ranks = nullptr;
  int64_t length = 0;
};

// For I32, I64, F32 or F64.
Function<RankArguments> rank_function(Jit& jit, DType dtype, bool descending);

}  // namespace glow::cpu
