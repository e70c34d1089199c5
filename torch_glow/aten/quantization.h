// What the rules for PyTorch's quantized tensors share.
#pragma once

#include "torch_glow/aten/rules.h"
#include "torch_glow/ir/quantized.h"

namespace glow::aten {

// c10::ScalarType's numbers for the quantized types whose codes are I8 and U8.
inline constexpr int64_t kQInt8 = 12, kQUInt8 = 13;

// Where eager derives a scale from a range, it gives no smaller one than the first, and the second
// in place of one whose reciprocal overflows.
inline constexpr float kLeastScale = 6.1e-5F;
inline constexpr double kScaleOfNoRange = 0.1;

// Declines a tensor that is not quantized, or is quantized per channel.
const Quantization& per_tensor(Ref x);
// Likewise, and also one that is empty, for which eager's operators have ways of their own.
Quantized parts_of(Ref x);

// How `quantize_per_tensor` rounds.
Rounding conversion_rounding(const Site& call);

// From an F64 scale and an I64 zero point.
Quantization quantization_of(const Site& call, Value scale, Value zero_point,
                             std::optional<int64_t> axis = std::nullopt);
// Leaves a call to PyTorch unless the scales are ordinary numbers and the zero points are codes.
Quantization checked(const Quantization& parameters, DType dtype);
// The scale and the zero point that the call asks for, from numbers or from tensors.
Quantization requested(const Site& call, DType dtype);

// The codes that are nearest to the F32 `steps` above the zero point, with any ReLU that the
// operator's name has.
Value rounded(const Site& call, Value steps, const Quantization& target, DType dtype,
              Rounding rounding = Rounding::ThenShift);
// Likewise for real numbers.
Value requantized(const Site& call, Value x, const Quantization& target, DType dtype,
                  Rounding rounding = Rounding::ThenShift);

Ref fresh_quantized(const Site& call, Value codes, const Quantization& parameters, Strides strides);
// In the memory format that `model` suggests.
Ref fresh_quantized(const Site& call, Value codes, const Quantization& parameters, Ref model);

// What the plain rule of the ATen operator `op` gives if the call's first argument is replaced.
Ref plain_result(const Site& call, std::string_view op, Argument first, Site::Name name = "self");
// Likewise, with the F32 `x` laid out as the first argument is.
Ref float_result(const Site& call, std::string_view op, Value x);

}  // namespace glow::aten
