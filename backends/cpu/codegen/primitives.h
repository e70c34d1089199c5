#pragma once

#include <span>

#include "backends/cpu/codegen/function_builder.h"
#include "torch_glow/ir/scalar_op.h"

namespace glow::cpu {

// A primitive on scalars, or on vectors of one width. `from` is the last operand's dtype.
Val emit_primitive(FunctionBuilder& f, ScalarOp op, std::span<const Val> operands, DType from,
                   DType to);
Val emit_cast(FunctionBuilder& f, Val value, DType from, DType to);
Val emit_mul_add(FunctionBuilder& f, Val a, Val b, Val c);
// The same for whole vectors of F32 whose factors each stand for two BF16 numbers.
Val emit_bf16_dot(FunctionBuilder& f, Val a, Val b, Val sums);
// Within each run of `side` lanes: the first or the second halves of `a` and `b`, interleaved.
Val emit_zip(FunctionBuilder& f, Val a, Val b, int64_t side, int64_t half);
// Within each run of `side` lanes: the sums of each two neighbours in `a`, and then in `b`.
Val emit_neighbour_sums(FunctionBuilder& f, Val a, Val b, int64_t side);
// In any order.
Val emit_sum_of_lanes(FunctionBuilder& f, Val floats);
// A value from the bits of a Literal.
Val emit_literal(FunctionBuilder& f, Val bits, DType dtype);

}  // namespace glow::cpu
