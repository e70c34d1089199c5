// Arithmetic on two or three operands.
#include <cmath>
#include <numbers>

#include "torch_glow/aten/pointwise.h"

namespace glow::aten {
namespace {

using enum ScalarOp;

// `x` times a Scalar argument that defaults to 1.
Value scaled(const Site& call, std::string_view name, Value x, DType dtype) {
  const Scalar factor = checked(call.scalar(name, int64_t{1}), dtype);
  decline_unless(is_float(dtype) || !std::holds_alternative<double>(factor), name,
                 " is a float, but the operands are not");
  decline_unless(dtype == DType::Bool || !std::holds_alternative<bool>(factor), name,
                 " is a bool, but the operands are not");
  if (as_double(factor) == 1) return x;
  return x * cast(call.builder().fill(factor, dtype), x.dtype());
}

Returns add(const Site& call) {
  const Ref a = call.self(), b = call.tensor("other");
  const DType dtype = call.result_type({a, b});
  const Value other = scaled(call, "alpha", numeric(b.computed(dtype)), dtype);
  return call.elementwise(numeric(a.computed(dtype)) + other, dtype, {a, b}, dtype);
}

Ref difference(const Site& call, Ref a, Ref b) {
  decline_unless(a.dtype() != DType::Bool && b.dtype() != DType::Bool,
                 "it is not defined for bool");
  const DType dtype = call.result_type({a, b});
  const Value other = scaled(call, "alpha", b.computed(dtype), dtype);
  return call.elementwise(a.computed(dtype) - other, dtype, {a, b}, dtype);
}

// A factor or a divisor with one element is not rounded to a half type first.
Value unrounded(Ref x, DType dtype) {
  return x.computed(numel(x.shape()) == 1 ? compute_type(dtype) : dtype);
}

Returns multiply(const Site& call) {
  const Ref a = call.self(), b = call.tensor("other");
  const DType dtype = call.result_type({a, b});
  const Value product =
      map(dtype == DType::Bool ? And : Mul, {a.computed(dtype), unrounded(b, dtype)});
  return call.elementwise(product, dtype, {a, b}, dtype);
}

Value divisor(Value b) {
  if (!is_float(b.dtype())) require(ne(b, 0), "an integer is divided by zero");
  return b;
}

Value truncated_remainder(Value a, Value b) { return apply(Rem, {a, divisor(b)}); }

// Whether flooring the quotient gives one less than truncating it.
Value rounds_down(Value remainder, Value b) {
  return ne(remainder, 0) & ne(lt(remainder, 0), lt(b, 0));
}

Value floored_remainder(Value a, Value b) {
  const Value remainder = truncated_remainder(a, b);
  return where(rounds_down(remainder, b), remainder + b, remainder);
}

Value truncated_quotient(Value a, Value b) {
  return is_float(a.dtype()) ? apply(Trunc, a / b) : a / divisor(b);
}

Value floored_quotient(Value a, Value b) {
  if (!is_float(a.dtype())) {
    const Value quotient = truncated_quotient(a, b);
    return quotient - cast(rounds_down(a - quotient * b, b), a.dtype());
  }
  // Python's definition: a / b may round up to a whole number, but the remainder is exact.
  const Value remainder = truncated_remainder(a, b), plain = a / b;
  const Value quotient = (a - remainder) / b - cast(rounds_down(remainder, b), a.dtype());
  const Value below = floor(quotient);
  const Value nearest = where(gt(quotient - below, 0.5), below + 1, below);
  return where(eq(b, 0), plain, where(eq(quotient, 0), apply(CopySign, {0, plain}), nearest));
}

Returns divide(const Site& call) {
  const std::string mode = call.string("rounding_mode", call.op() == "floor_divide" ? "floor" : "");
  const bool exact = mode.empty() && !call.has("rounding_mode");
  decline_unless(exact || mode == "floor" || mode == "trunc", "there is no rounding mode ", mode);
  const Ref a = call.self(), b = call.tensor("other");
  const DType dtype = common_type(call, exact ? Typing::ToFloat : Typing::Numbers, {a, b});
  const Value x = a.computed(dtype), y = unrounded(b, dtype);
  Value quotient = exact             ? x / y
                   : mode == "floor" ? floored_quotient(x, y)
                                     : truncated_quotient(x, y);
  if (mode == "trunc" && is_half(dtype) && numel(b.shape()) != 1) {
    quotient = apply(Trunc, cast(cast(x / y, dtype), x.dtype()));
  }
  return call.elementwise(quotient, dtype, {a, b}, dtype);
}

Value integer_power(Value base, int64_t exponent) {
  if (exponent <= 1) return constant_power(base, static_cast<double>(exponent));
  const Value even = integer_power(base * base, exponent / 2);
  return exponent % 2 == 0 ? even : even * base;
}

Value integer_power(Value base, Value exponent) {
  const Value odd = ne(apply(And, {exponent, 1}), 0);
  Value result = where(odd, base, 1), square = base;
  for (int64_t bit = 1; bit < 8 * size_of(base.dtype()); ++bit) {
    square = square * square;
    result = where(ne(apply(And, {apply(Shr, {exponent, bit}), 1}), 0), result * square, result);
  }
  // Only 1 and -1 have whole reciprocals.
  return where(lt(exponent, 0) & ne(abs(base), 1), 0, result);
}

Returns power(const Site& call) {
  const Ref base = call.self(), exponent = call.tensor("exponent");
  const DType dtype = common_type(call, Typing::Numbers, {base, exponent});
  const Value x = base.computed(dtype);
  if (call.is_tensor("exponent")) {
    const Value y = exponent.computed(dtype);
    const std::optional<Scalar> known = known_element(y);
    const bool simple = known && as_double(*known) >= 1;
    Value result;
    if (is_float(dtype)) {
      result = simple ? constant_power(x, as_double(*known)) : pow(x, y);
    } else {
      result = simple ? integer_power(x, std::get<int64_t>(*known)) : integer_power(x, y);
    }
    if (!call.is_tensor("self")) return call.fresh(broadcast(result, exponent.shape()), dtype);
    return call.elementwise(result, dtype, {base, exponent}, dtype);
  }
  const double constant = as_double(checked(call.scalar("exponent"), dtype));
  decline_unless(is_float(dtype) || constant >= 0, "an integer has no negative power");
  // For float16 alone, eager calls pow, which unlike a root ignores the sign of 0 and of infinity.
  const bool is_half_root = dtype == DType::F16 && std::abs(constant) == 0.5;
  const Value y = is_half_root ? where(eq(x, 0) | eq(x, -HUGE_VAL), abs(x), x) : x;
  const Value result =
      is_float(dtype) ? constant_power(y, constant) : integer_power(x, call.integer("exponent"));
  return call.elementwise(result, dtype, {base}, dtype);
}

// A NaN loses against a number.
template <ScalarOp Extreme>
Value numeric_extreme(Value a, Value b) {
  return where(is_nan(a), b, where(is_nan(b), a, apply(Extreme, {a, b})));
}

Returns clamp_rule(const Site& call) {
  const Ref x = call.self();
  std::vector<Ref> operands{x}, laid_out{x};
  for (const char* bound : {"min", "max"}) {
    if (call.has(bound)) operands.push_back(call.tensor(bound));
    if (call.is_tensor(bound)) laid_out.push_back(operands.back());
  }
  decline_unless(operands.size() > 1, "it has neither bound");
  const DType dtype = common_type(call, Typing::Numbers, operands);
  Value result = x.computed(dtype);
  for (const auto& [bound, op] : {std::pair{"min", Max}, {"max", Min}}) {
    if (!call.has(bound)) continue;
    if (!call.is_tensor(bound)) {
      // Other operators wrap such a number. PyTorch 2.16 ignores the bound, or raises.
      decline_unless(dtype != DType::U8 || as_double(call.scalar(bound)) >= 0,
                     "an unsigned tensor has a negative bound");
      checked(call.scalar(bound), dtype);
    }
    result = map(op, {result, call.tensor(bound).computed(dtype)});
  }
  return call.elementwise(result, dtype, laid_out, dtype);
}

Returns add_combined(const Site& call) {
  const std::vector<Ref> operands{call.self(), call.tensor("tensor1"), call.tensor("tensor2")};
  const DType dtype = common_type(call, Typing::Numbers, operands);
  const bool divides = call.op() == "addcdiv";
  decline_unless(!divides || is_float(operands[1].dtype()) || is_float(operands[2].dtype()),
                 "it does not divide integers");
  const Value first =
      operands[1].computed(dtype) * checked(call.scalar("value"), compute_type(dtype));
  const Value term = map(divides ? Div : Mul, {first, operands[2].computed(dtype)});
  return call.elementwise(operands[0].computed(dtype) + term, dtype, operands, dtype);
}

Returns fused_multiply_add(const Site& call) {
  const std::vector<Ref> operands{call.tensor_at(0), call.tensor_at(1), call.tensor_at(2)};
  const DType dtype = call.result_type(operands);
  const Value sum =
      mul_add(numeric(operands[0].computed(dtype)), numeric(unrounded(operands[1], dtype)),
              numeric(operands[2].computed(dtype)));
  return call.elementwise(sum, dtype, operands, dtype);
}

Returns lerp(const Site& call) {
  const Ref weight = call.tensor("weight");
  std::vector<Ref> operands{call.self(), call.tensor("end")};
  if (weight.rank() > 0) operands.push_back(weight);
  const DType dtype = expect_float(expect_same_dtype(operands));
  decline_unless(weight.wrapped() || weight.dtype() == dtype || operands[0].rank() > 0,
                 "the weight has another dtype");
  const Value start = operands[0].computed(), end = operands[1].computed();
  const Value share = weight.computed(call.is_tensor("weight") ? dtype : compute_type(dtype));
  // Measuring from the nearer end makes both ends exact.
  const Value near = lt(abs(share), 0.5);
  const Value mixed = mul_add(where(near, share, share - 1), end - start, where(near, start, end));
  return call.elementwise(mixed, dtype, operands);
}

Value log_add_exp(const Site& call, Value a, Value b) {
  const Value gap = -abs(a - b);
  const Value rest =
      call.op() == "logaddexp" ? log1p(exp(gap)) : log1p(pow(2, gap)) * std::numbers::log2e;
  return where(eq(a, b) & eq(abs(a), kInfinity), a, maximum(a, b) + rest);
}

template <ScalarOp Logarithm>
Value x_log_y(Value x, Value y) {
  return where(eq(x, 0) & ~is_nan(y), 0, x * apply(Logarithm, y));
}

Value heaviside(const Site& call, Value x, Value at_zero) {
  expect_same_dtype({call.self(), call.tensor("values")});
  return where(eq(x, 0), at_zero, cast(gt(x, 0), x.dtype()));
}

}  // namespace

void add_arithmetic_rules(Rules& rules) {
  using enum Typing;
  constexpr std::string_view kForms = "Tensor Scalar";
  rules.add_elementwise("add", kForms, add);
  rules.add_elementwise("sub subtract", kForms, [](const Site& call) {
    return difference(call, call.self(), call.tensor("other"));
  });
  rules.add("rsub", kForms,
            [](const Site& call) { return difference(call, call.tensor("other"), call.self()); });
  rules.add_elementwise("mul multiply", kForms, multiply);
  rules.add_elementwise("div divide true_divide", "Tensor Scalar Tensor_mode Scalar_mode", divide);
  rules.add_elementwise("floor_divide", "default Tensor Scalar", divide);
  rules.add_elementwise("fmod", kForms, binary(Numbers, truncated_remainder));
  rules.add_elementwise("remainder", "Tensor Scalar Scalar_Tensor",
                        binary(Numbers, floored_remainder));
  rules.add_elementwise("pow", "Tensor Scalar Tensor_Tensor Tensor_Scalar", power);
  rules.add("maximum", "default", primitive(Any, Max));
  rules.add("minimum", "default", primitive(Any, Min));
  rules.add("max", "other", primitive(Any, Max));
  rules.add("min", "other", primitive(Any, Min));
  rules.add("fmax", "default", binary(Any, numeric_extreme<Max>));
  rules.add("fmin", "default", binary(Any, numeric_extreme<Min>));
  rules.add_elementwise("clamp clip clamp_min clamp_max", "default Tensor", clamp_rule);
  rules.add_elementwise("addcmul addcdiv", "default", add_combined);
  rules.add("prims::fma", "default", fused_multiply_add);
  rules.add_elementwise("lerp", kForms, lerp);
  rules.add_elementwise("atan2 arctan2", "default", primitive(ToFloat, Atan2));
  rules.add_elementwise("hypot", "default", primitive(Floats, Hypot));
  rules.add_elementwise("copysign", kForms, primitive(ToFloat, CopySign));
  rules.add("logaddexp logaddexp2", "default", binary(Floats, log_add_exp));
  rules.add_elementwise("xlogy", "Tensor Scalar_Self Scalar_Other", binary(ToFloat, x_log_y<Log>));
  rules.add("special_xlog1py", "default self_scalar other_scalar", binary(ToFloat, x_log_y<Log1p>));
  rules.add_elementwise("heaviside", "default", binary(Any, heaviside));
}

}  // namespace glow::aten
