// The scalar primitives on the widest types. Array::set rounds or wraps a result to its dtype.
#pragma once

#include <cstdint>

#include "torch_glow/ir/scalar_op.h"

namespace glow::interpreter {

// Operands beyond the primitive's count are ignored, and comparisons give 0 or 1. Bitcast and
// Select move bits rather than compute, and are not here.
double primitive(ScalarOp op, double a, double b = 0, double c = 0);
// Not is the bitwise one.
int64_t primitive(ScalarOp op, int64_t a, int64_t b = 0, int64_t c = 0);

}  // namespace glow::interpreter
