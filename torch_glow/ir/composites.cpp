#include "torch_glow/ir/composites.h"

#include <numbers>

namespace glow {
namespace {

Value exp(Value x) { return apply(ScalarOp::Exp, x); }
Value rsqrt(Value x) { return 1 / apply(ScalarOp::Sqrt, x); }
Value below_maximum(Value x, int64_t axis) { return x - reduce(ScalarOp::Max, x, {axis}); }

}  // namespace

Value sigmoid(Value x) { return 1 / (1 + exp(-x)); }
Value silu(Value x) { return x / (1 + exp(-x)); }
Value gelu(Value x) { return x * apply(ScalarOp::NormalCdf, x); }

Value gelu_tanh(Value x) {
  // (1 + tanh u) / 2 is the sigmoid of 2u.
  constexpr double kSlope = -2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x / (1 + exp(x * mul_add(x * x, kSlope * 0.044715, kSlope)));
}

Value mean(Value x, const Axes& axes) {
  const Value sum = reduce(ScalarOp::Add, x, axes);
  int64_t count = 1;
  for (int64_t axis : axes) count *= x.extent(axis);
  return sum / count;
}

Value softmax(Value x, int64_t axis) {
  const Value weights = exp(below_maximum(x, axis));
  return weights * (1 / reduce(ScalarOp::Add, weights, {axis}));
}

Value log_softmax(Value x, int64_t axis) {
  const Value shifted = below_maximum(x, axis);
  return shifted - apply(ScalarOp::Log, reduce(ScalarOp::Add, exp(shifted), {axis}));
}

Normalized normalized(Value x, const Axes& axes, double epsilon) {
  const Value centre = mean(x, axes), centred = x - centre;
  const Value scale = rsqrt(mean(centred * centred, axes) + epsilon);
  return {centred * scale, centre, scale};
}

Value normalize(Value x, const Axes& axes, double epsilon) {
  return normalized(x, axes, epsilon).value;
}

Value affine(Value x, std::optional<Value> scale, std::optional<Value> shift) {
  if (scale && shift) return mul_add(x, *scale, *shift);
  if (scale) return x * *scale;
  return shift ? x + *shift : x;
}

Value batch_norm(Value x, Value mean, Value variance, std::optional<Value> weight,
                 std::optional<Value> bias, double epsilon) {
  const Value scale = affine(rsqrt(variance + epsilon), weight, std::nullopt);
  const Value shift = affine(-mean, scale, bias);
  return mul_add(x, per_channel(scale, x.rank()), per_channel(shift, x.rank()));
}

Value per_channel(Value vector, int64_t rank) {
  Shape shape(rank, 1);
  shape.at(1) = numel(vector.shape());
  return reshape(vector, shape);
}

}  // namespace glow
