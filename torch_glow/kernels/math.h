#pragma once

#include "torch_glow/kernels/body.h"

namespace glow {

// Spells the F32 forms of Exp, Log, Tanh, Erf, Lgamma and NormalCdf in arithmetic that vectorises,
// and the F64 NormalCdf in Erfc. Exp and Log are within 2 ULP, Tanh and Erf within 6, NormalCdf
// within 3e-7, and Lgamma within 1 ULP plus 1e-13. NaNs, infinities and subnormal numbers give what
// <math.h> gives.
Body expand_math(const Body& body);

}  // namespace glow
