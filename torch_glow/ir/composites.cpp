#include "torch_glow/ir/composites.h"

#include "torch_glow/ir/movement.h"
#include "torch_glow/ir/numbers.h"

namespace glow {
namespace {

Value exp(Value x) { return apply(ScalarOp::Exp, x); }
Value rsqrt(Value x) { return 1 / apply(ScalarOp::Sqrt, x); }
Value below_maximum(Value x, int64_t axis) { return x - reduce(ScalarOp::Max, x, {axis}); }

}  // namespace

Value sigmoid(Value x) { return 1 / (1 + exp(-x)); }
Value silu(Value x) { return x / (1 + exp(-x)); }
Value gelu(Value x) { return x * apply(ScalarOp::NormalCdf, x); }

Value gelu_tanh(Value x) { return x / (1 + exp(x * mul_add(x * x, -kGeluCubic, -kGeluLinear))); }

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

Value safe_softmax(Value x, int64_t axis) {
  return where(eq(reduce(ScalarOp::Max, x, {axis}), -kInfinity), 0, softmax(x, axis));
}

Value attention_scores(const op::Attention& attention, const std::vector<Value>& operands) {
  const int64_t last = operands[0].rank() - 1;
  Value x = matmul(operands[0], transpose(operands[1], last - 1, last)) * attention.scale;
  if (operands.size() > 3) x = x + operands[3];
  if (!attention.causal) return x;
  return where(le(positions(x, last), positions(x, last - 1)), x, -kInfinity);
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

Value per_channel(Value vector, int64_t rank) { return along(vector, 1, rank); }

}  // namespace glow
