// How the I8 weights of an integer product are packed: [batch..., panels, taps, words, panel, 4].
// Each tap is padded with zeros to whole runs, so a backend may read past the end of a row of
// codes.
#pragma once

#include "torch_glow/ir/builder.h"

namespace glow {

// The codes that one lane multiplies in one step, and in the steps that are taken together.
inline constexpr int64_t kWordDepth = 4, kRunDepth = 16;

// The bits of a run's bound. Each is set if that sum may leave 16 bits in one of the panel's
// columns. A set is the first halves of the run's words, or their second halves.
inline constexpr uint8_t kSetOverflows = 1, kPairOverflows = 2;
// The same for codes under 128, whose pairs never do.
inline constexpr uint8_t kSetOfSmallCodesOverflows = 4;

// The U8 bound of each run of the packed weights, in their order.
Value run_bounds(Value packed, int64_t panel);

}  // namespace glow
