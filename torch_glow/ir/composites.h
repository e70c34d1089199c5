// Functions that kernels are tuned for, spelt in primitives. Operands are F32 or F64.
#pragma once

#include <numbers>
#include <optional>

#include "torch_glow/ir/builder.h"

namespace glow {

Value sigmoid(Value x);
Value silu(Value x);
Value gelu(Value x);
// x * sigmoid(kGeluLinear * x + kGeluCubic * x^3), since (1 + tanh u) / 2 is the sigmoid of 2u.
Value gelu_tanh(Value x);
inline constexpr double kGeluLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
inline constexpr double kGeluCubic = kGeluLinear * 0.044715;
Value mean(Value x, const Axes& axes);
Value softmax(Value x, int64_t axis);
Value log_softmax(Value x, int64_t axis);
// Softmax, but 0 along a row that is all -inf.
Value safe_softmax(Value x, int64_t axis);
// What an Attention of these operands takes the softmax of.
Value attention_scores(const op::Attention& attention, const std::vector<Value>& operands);
struct Normalized {
  Value value;        // (x - mean) * scale
  Value mean, scale;  // The scale is 1 / sqrt(biased variance + epsilon).
};
Normalized normalized(Value x, const Axes& axes, double epsilon);
// Its value alone.
Value normalize(Value x, const Axes& axes, double epsilon);
// x * scale + shift, with either left out.
Value affine(Value x, std::optional<Value> scale, std::optional<Value> shift);
// Normalises axis 1 with the given statistics. All but `x` are vectors.
Value batch_norm(Value x, Value mean, Value variance, std::optional<Value> weight,
                 std::optional<Value> bias, double epsilon);
// A vector as a tensor of `rank` axes that runs along axis 1.
Value per_channel(Value vector, int64_t rank);

}  // namespace glow
