// The gradients of activations, softmax and the norms over rows. The first argument of each is the
// gradient of the operator's result.
#include <numbers>

#include "torch_glow/aten/layers.h"
#include "torch_glow/aten/pointwise.h"
#include "torch_glow/ir/composites.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

using std::numbers::inv_sqrtpi, std::numbers::sqrt2;

Returns threshold_gradient(const Site& call) {
  const Ref g = call.self(), x = call.tensor("self");
  const DType dtype = common_type(call, Typing::Numbers, {x, g});
  const Value below = le(x.computed(dtype), checked(call.scalar("threshold"), compute_type(dtype)));
  return call.elementwise(where(below, 0, g.computed(dtype)), dtype, {x, g}, dtype);
}

Value gelu_gradient(const Site& call, Value g, Value x) {
  if (!approximates_gelu(call)) {
    const Value density = exp(x * x * -0.5) * (inv_sqrtpi / sqrt2);
    return g * mul_add(x, density, apply(ScalarOp::NormalCdf, x));
  }

  const Value s = sigmoid(x * mul_add(x * x, kGeluCubic, kGeluLinear));
  return g * mul_add(x * s * (1 - s), mul_add(x * x, 3 * kGeluCubic, kGeluLinear), s);
}

Value silu_gradient(Value g, Value x) {
  const Value s = sigmoid(x);
  return g * s * mul_add(x, 1 - s, 1);
}

Returns softmax_gradient(const Site& call) {
  const Ref gradient = call.self(), output = call.tensor("output");
  const DType dtype = expect_float(expect_same_dtype({gradient, output}));
  decline_unless(gradient.shape() == output.shape(), "the gradient has another shape");
  decline_unless(call.integer("input_dtype") == code_of(dtype), "the input had another dtype");
  const Axes axes{wrap_axis(call.integer("dim"), output.rank())};
  const Value g = at_least_1d(gradient.computed()), y = at_least_1d(output.computed());
  const Value result = call.op() == "_softmax_backward_data"
                           ? y * (g - reduce(ScalarOp::Add, g * y, axes))
                           : mul_add(exp(y), -reduce(ScalarOp::Add, g, axes), g);
  return call.fresh(reshape(result, output.shape()), dtype);
}

// For a layer norm, or an RMS norm, which has no mean and no bias.
Returns norm_gradient(const Site& call) {
  const Ref gradient = call.self(), input = call.tensor("input");
  const DType dtype = expect_float(expect_same_dtype({gradient, input})),
              wide = compute_type(dtype);
  decline_unless(gradient.shape() == input.shape() && !input.empty(),
                 "the gradient has another shape, or is empty");
  const bool centred = call.op() == "native_layer_norm_backward";
  decline_unless(centred || !call.on_cpu(), "it is not defined on the CPU");
  const Axes row = normalized_axes(call), others = all_axes(row[0]);
  Shape per_row = input.shape();
  for (int64_t axis : row) per_row[axis] = 1;
  const auto widened = [&](std::string_view name) {
    const Ref x = call.tensor(name);
    decline_unless(compute_type(x.dtype()) == wide, name, " is of ", x.dtype());
    return x.computed();
  };
  const Value g = gradient.computed(), scale = reshape(widened("rstd"), per_row);
  const Value x = input.computed();
  const Value normal = (centred ? x - reshape(widened("mean"), per_row) : x) * scale;
  const Value weighted = call.has("weight") ? g * widened("weight") : g;
  Value spread = weighted - normal * mean(weighted * normal, row);
  if (centred) spread = spread - mean(weighted, row);

  const Shape wanted = call.integers("output_mask");
  decline_unless(wanted.size() == (centred ? 3 : 2), "the mask has another length");
  // One after the other, the two sums share a pass over memory.
  const Value by_weight = reduce(ScalarOp::Add, g * normal, others),
              by_bias = reduce(ScalarOp::Add, g, others);
  const auto summed = [&](size_t position, std::string_view name, Value sums) {
    if (wanted[position] == 0) return call.withheld();
    const Ref parameter = call.tensor(name);
    return call.fresh(reshape(sums, parameter.shape()), parameter.dtype());
  };
  const Ref of_weight = summed(1, "weight", by_weight);
  const Ref of_input = wanted[0] != 0 ? call.fresh(spread * scale, dtype) : call.withheld();
  if (!centred) return {of_input, of_weight};
  return {of_input, of_weight, summed(2, "bias", by_bias)};
}

}  // namespace

void add_gradient_rules(Rules& rules) {
  using enum Typing;
  rules.add("threshold_backward", "default", threshold_gradient);
  rules.add("gelu_backward", "default", binary(Floats, gelu_gradient));
  rules.add("silu_backward", "default", binary(Floats, silu_gradient));
  rules.add("sigmoid_backward", "default",
            binary(Floats, [](Value g, Value y) { return g * (1 - y) * y; }));
  rules.add("tanh_backward", "default",
            binary(Floats, [](Value g, Value y) { return g * (1 - y * y); }));
  rules.add("_softmax_backward_data _log_softmax_backward_data", "default", softmax_gradient);
  rules.add("native_layer_norm_backward _fused_rms_norm_backward", "default", norm_gradient);
}

}  // namespace glow::aten
