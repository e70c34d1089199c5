// Activation functions, and dropout in eval mode.
#include "torch_glow/aten/layers.h"
#include "torch_glow/aten/pointwise.h"
#include "torch_glow/ir/composites.h"

namespace glow::aten {
namespace {

// A Scalar argument that eager converts to the tensor's dtype.
Value parameter(const Site& call, std::string_view name) {
  const DType dtype = call.self().dtype();
  return cast(call.builder().fill(checked(call.scalar(name), dtype), dtype), compute_type(dtype));
}

Value gelu_form(const Site& call, Value x) {
  return approximates_gelu(call) ? gelu_tanh(x) : gelu(x);
}

Returns hardtanh(const Site& call) {
  const Ref x = call.self();
  const Scalar low = checked(call.scalar("min_val", int64_t{0}), x.dtype());
  const Scalar high = checked(call.scalar("max_val", int64_t{6}), x.dtype());
  decline_unless(x.dtype() != DType::Bool, "it is not defined for bool");
  decline_unless(is_signed(x.dtype()) || std::min(as_double(low), as_double(high)) >= 0,
                 "an unsigned tensor cannot have a negative limit");
  return call.fresh_like(clamp(x.computed(), low, high), x);
}

Value exponential_unit(Value x, double alpha, double scale, double input_scale) {
  const Value below = apply(ScalarOp::Expm1, input_scale == 1 ? x : x * input_scale);
  return where(le(x, 0), below * (alpha * scale), scale == 1 ? x : x * scale);
}

Value elu(const Site& call, Value x) {
  return exponential_unit(x, call.real("alpha"), call.real("scale"), call.real("input_scale"));
}

Value celu(const Site& call, Value x) {
  const double alpha = call.real("alpha");
  decline_unless(alpha != 0, "alpha is 0");
  return exponential_unit(x, alpha, 1, 1 / alpha);
}

Value selu(Value x) { return exponential_unit(x, 1.6732632423543772, 1.0507009873554805, 1); }

Value leaky(Value x, Operand slope) { return where(gt(x, 0), x, x * slope); }

Returns prelu(const Site& call) {
  const Ref x = call.self(), weight = call.tensor("weight");
  const DType dtype = expect_float(expect_same_dtype({x, weight}));
  const int64_t count = numel(weight.shape());
  decline_unless(weight.rank() <= 1 && (count == 1 || (x.rank() > 1 && count == x.extent(1))),
                 "expected one weight, or one for each channel");
  const Value slope =
      count == 1 ? reshape(weight.computed(), {}) : per_channel(weight.computed(), x.rank());
  return call.elementwise(leaky(x.computed(), slope), dtype, {x});
}

Value softplus(const Site& call, Value x) {
  const double beta = call.real("beta");
  const Value scaled = beta == 1 ? x : x * beta, soft = log1p(exp(scaled));
  return where(gt(scaled, call.real("threshold")), x, beta == 1 ? soft : soft / beta);
}

// tanh(log(1 + e)) is n / (n + 2) with n = e * (e + 2), and is 1 long before n overflows.
Value mish(Value x) {
  const Value e = exp(minimum(x, 20)), n = e * (e + 2);
  return x * (n / (n + 2));
}

Value hardshrink(const Site& call, Value x) {
  return where(le(abs(x), parameter(call, "lambd")), 0, x);
}

Value softshrink(const Site& call, Value x) {
  decline_unless(call.real("lambd") >= 0, "lambda is negative");
  const Value width = parameter(call, "lambd");
  return where(gt(x, width), x - width, where(lt(x, -width), x + width, x * 0));
}

Value threshold(const Site& call, Value x) {
  return where(le(x, checked(call.scalar("threshold"), x.dtype())), parameter(call, "value"), x);
}

Returns log_sigmoid(const Site& call) {
  const Value x = call.self().computed();
  return call.fresh(minimum(x, 0) - log1p(exp(-abs(x))), expect_float(call.self().dtype()));
}

Returns glu(const Site& call) {
  const Ref x = call.self();
  const int64_t axis = wrap_axis(call.integer("dim"), x.rank()), half = x.extent(axis) / 2;
  decline_unless(x.extent(axis) % 2 == 0, "the extent to halve is odd");
  const Value all = x.computed();
  const Value gated = slice(all, axis, 0, half) * sigmoid(slice(all, axis, half, half));
  return call.fresh(gated, expect_float(x.dtype()),
                    elementwise_strides(gated.shape(), {{gated.shape(), x.strides()}}));
}

Returns dropout(const Site& call) {
  const double chance = call.real("p");
  decline_unless(chance >= 0 && chance <= 1, "the probability ", chance, " is not in [0, 1]");
  decline_unless(!call.flag("train") || chance == 0, "it draws random numbers");
  return call.self();
}

}  // namespace

void add_activation_rules(Rules& rules) {
  using enum Typing;
  const auto add = [&](std::string_view ops, const Rule& rule) {
    rules.add_elementwise(ops, "default", rule);
  };
  add("relu", unary(Numbers, [](Value x) { return maximum(x, 0); }));
  add("hardtanh relu6", hardtanh);
  add("sigmoid special_expit", unary(ToFloat, sigmoid));
  add("silu", unary(Floats, silu));
  add("gelu", unary(Floats, gelu_form));
  add("hardsigmoid", unary(Floats, [](Value x) { return clamp(x + 3, 0, 6) / 6; }));
  add("hardswish", unary(Floats, [](Value x) { return x * clamp(x + 3, 0, 6) * (1.0 / 6); }));
  add("leaky_relu", unary(Floats, [](const Site& call, Value x) {
        return leaky(x, call.real("negative_slope"));
      }));

  add("elu", unary(Floats, elu));
  add("celu", unary(Floats, celu));
  add("selu", unary(Floats, selu));
  add("mish", unary(Floats, mish));
  add("softplus", unary(Floats, softplus));
  add("hardshrink", unary(Floats, hardshrink));
  add("softshrink", unary(Floats, softshrink));
  add("threshold", unary(Numbers, threshold));
  add("dropout feature_dropout alpha_dropout feature_alpha_dropout", dropout);
  rules.add("prelu", "default", prelu);
  rules.add("log_sigmoid", "default", log_sigmoid);
  rules.add("glu", "default", glu);
}

}  // namespace glow::aten
