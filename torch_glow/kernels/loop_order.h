#pragma once

#include <algorithm>
#include <bit>
#include <optional>

#include "torch_glow/kernels/body.h"

namespace glow {

// Up to this stride, a few whole vectors hold all the elements of one, and are shuffled.
inline constexpr int64_t kMostShuffledStride = 4;

// The widest vector of at most `most` lanes, a power of two, that a loop can fill.
constexpr int vector_width(int64_t most, int64_t extent) {
  return static_cast<int>(std::min<int64_t>(most, std::bit_floor<uint64_t>(extent)));
}

// A variable, and the extent of an inner loop to cut from it, that would do away with a Quotient.
std::optional<Loop> find_split(const Body& body);

// Orders the loops as memory is ordered, and merges neighbours that every index treats as one.
Body with_ordered_loops(Body body);

// Moves the loop that is best run a vector at a time to be the last of the outer or of the inner
// loops, and says whether it is an inner one. A body without outer loops gets one of extent 1.
bool choose_vector_loop(Body& body, int lanes);

// Finds an outer loop along which the accesses that the last one scatters stay within cache lines,
// or keep their computed indices, and makes it the last but one. Returns whether there is one.
bool choose_partner_loop(Body& body);

// For sums of products whose vectors run along the last outer loop: finds another outer loop whose
// points all multiply the same vectors, and makes it the last but one. Returns whether there is
// one.
bool choose_sharing_loop(Body& body);

// Whether a loop's neighbouring points address neither one element nor neighbouring ones. `varies`
// is `varies_with` that loop.
bool is_scattered(const Index& index, const Loop& loop, const std::vector<bool>& varies);

}  // namespace glow
