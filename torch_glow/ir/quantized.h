// Quantized tensors as plain integers, with their scales and zero points as ordinary operands.
#pragma once

#include <optional>

#include "torch_glow/ir/builder.h"

namespace glow {

// Stands for (codes - zero_point) * scale. The scale is F32 and the zero point I32, and both
// broadcast against the codes.
struct Quantized {
  Value codes, scale, zero_point;
};

constexpr bool is_code(DType dtype) { return dtype == DType::U8 || dtype == DType::I8; }
constexpr int64_t least_code(DType dtype) { return dtype == DType::U8 ? 0 : -128; }
constexpr int64_t most_code(DType dtype) { return least_code(dtype) + 255; }

// Whether the zero point is added after rounding or before. That decides where a tie goes.
enum class Rounding : uint8_t { ThenShift, AfterShift };

// The codes from `least` to `most` that are nearest to the F32 `steps` + `zero_point`. They are U8
// or else I8 if that holds them, and otherwise I32. Ties go to even, and NaN to `least`.
Value to_codes(Value steps, Value zero_point, int64_t least, int64_t most, Rounding rounding);
// `to_codes` of x times the scale's reciprocal.
Quantized quantize(Value x, Value scale, Value zero_point, int64_t least, int64_t most,
                   Rounding rounding);

// The codes less the zero point.
Value centred(const Quantized& x, DType dtype = DType::F32);
Value dequantize(const Quantized& x);
// The parts of a value that `dequantize` made, each of the value's shape.
std::optional<Quantized> as_dequantized(Value x);

// Whether `integer_sums` multiplies integers. Otherwise floats give the same sums sooner, or I32
// would not hold them.
bool suits_integers(const Op& contraction, const Shape& weights);

// A MatMul or a Conv of (x.codes - x.zero_point) and (weights.codes - weights.zero_point), summed
// exactly and then rounded to F32. The scales are not used. Codes are U8 or I8, and the operands
// have the shapes that the node takes. x has one zero point, which is a code.
// The weights have one, or one for each column or filter, and cost least if they
// are I8 with a Fill of 0.
Value integer_sums(const Op& contraction, const Quantized& x, const Quantized& weights);

// A value that is the same along all but the columns or filters of a contraction's `weights`, as an
// operand that broadcasts against its result.
Value along_results(const Op& contraction, Value weights);
// As a 0-dim value.
Value first_element(Value x);

}  // namespace glow
