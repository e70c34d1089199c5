// How the I8 weights of an integer product are packed: [batch..., panels, taps, words, panel, 4].
// Each tap is padded with zeros to whole runs, so a backend may read past the end of a row of
// codes.
#pragma once

#include "torch_glow/ir/builder.h"

namespace glow {

// The codes that one lane multiplies in one step, and in the steps that are taken together.
inline constexpr int64_t kWordDepth = 4, kRunDepth = 16;

// What stays within 16 bits for any U8 codes up to a greatest one, in all the columns of one run of
// a panel.
enum class RunBound : uint8_t {
  Lanes,  // The sum over the first halves of the run's words, and that over their second halves.
  Pairs,  // The sum over half a word.
  None,
};

// The U8 RunBound of each run of the packed weights, in their order.
Value run_bounds(Value packed, int64_t panel, int64_t greatest_code);

}  // namespace glow
