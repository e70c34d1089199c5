#pragma once

#include "torch_glow/kernels/body.h"

namespace glow {

// Spells Exp, Lgamma and the F32 forms of Log, Tanh, Erf and NormalCdf in arithmetic that
// vectorises, and the F64 NormalCdf in Erfc. Exp and Log are within 2 ULP, Tanh and Erf within 6,
// and NormalCdf within 3e-7. Lgamma is within 2e-15 of its size before it is rounded, plus 4e-15
// below 0. NaNs, infinities and subnormal numbers give what <math.h> gives.
Body expand_math(const Body& body);

}  // namespace glow
