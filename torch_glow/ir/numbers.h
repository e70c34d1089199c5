// Numbers that follow from the formats of floats.
#pragma once

#include <limits>

namespace glow {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kGreatestF16 = 65504;
// Adding this to an F32 of at most 2^22 leaves its nearest integer in the low bits.
inline constexpr float kRounder = 0x1.8p23;

}  // namespace glow
