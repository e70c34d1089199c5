// Mathematical functions of one operand.
#include <cmath>
#include <numbers>

#include "torch_glow/aten/pointwise.h"

namespace glow::aten {
namespace {

using enum ScalarOp;
using std::numbers::pi;

constexpr std::pair<std::string_view, ScalarOp> kFunctions[] = {
    {"sqrt", Sqrt},
    {"exp", Exp},
    {"expm1 special_expm1", Expm1},
    {"log", Log},
    {"log1p special_log1p", Log1p},
    {"log2", Log2},
    {"log10", Log10},
    {"sin", Sin},
    {"cos", Cos},
    {"tan", Tan},
    {"asin arcsin", Asin},
    {"acos arccos", Acos},
    {"atan arctan", Atan},
    {"sinh", Sinh},
    {"cosh", Cosh},
    {"tanh", Tanh},
    {"asinh arcsinh", Asinh},
    {"acosh arccosh", Acosh},
    {"atanh arctanh", Atanh},
    {"erf special_erf", Erf},
    {"erfc special_erfc", Erfc},
    {"lgamma special_gammaln", Lgamma},
};

template <ScalarOp Rounding>
Value rounded(Value x) {
  return is_float(x.dtype()) ? apply(Rounding, x) : x;
}

Value round_to_decimals(const Site& call, Value x) {
  const int64_t decimals = call.integer("decimals");
  const Value scale = call.builder().fill(std::pow(10.0, std::abs(decimals)), x.dtype());
  return decimals < 0 ? apply(Round, x / scale) * scale : apply(Round, x * scale) / scale;
}

Value sign(Value x) {
  return x.dtype() == DType::Bool ? x : cast(gt(x, 0), x.dtype()) - cast(lt(x, 0), x.dtype());
}

Value sinc(Value x) {
  const Value angle = x * pi;
  return where(eq(x, 0), 1, apply(Sin, angle) / angle);
}

Value logit(const Site& call, Value x) {
  const double margin = call.real("eps", -1);
  if (margin >= 0) x = where(lt(x, margin), margin, minimum(x, 1 - margin));
  return log(x / (1 - x));
}

// In double it is spelt as in eager, which loses digits in the lower tail. In float that would
// magnify the error of our erf.
Value normal_distribution(Value x) {
  const Value scaled = x * (std::numbers::sqrt2 / 2);
  return (x.dtype() == DType::F64 ? 1 + apply(Erf, scaled) : apply(Erfc, -scaled)) * 0.5;
}

Returns nan_to_num(const Site& call) {
  const Value x = call.self().computed();
  if (!is_float(x.dtype())) return call.fresh_like(x, call.self());
  const double most = greatest(call.self().dtype());
  const Value finite = where(eq(x, kInfinity), call.real("posinf", most),
                             where(eq(x, -kInfinity), call.real("neginf", -most), x));
  return call.fresh_like(where(is_nan(x), call.real("nan", 0), finite), call.self());
}

Returns square(const Site& call) {
  const Ref x = call.self();
  const DType dtype = x.dtype() == DType::Bool ? DType::I64 : x.dtype();
  return call.elementwise(constant_power(x.computed(dtype), 2), dtype, {x}, dtype);
}

}  // namespace

void add_unary_rules(Rules& rules) {
  using enum Typing;
  const auto add = [&](std::string_view ops, const Rule& rule) {
    rules.add_elementwise(ops, "default", rule);
  };
  for (const auto& [ops, function] : kFunctions) add(ops, primitive(ToFloat, function));
  add("neg negative", primitive(Numbers, Neg));
  add("abs absolute", primitive(Numbers, Abs));
  add("floor", unary(Numbers, rounded<Floor>));
  add("ceil", unary(Numbers, rounded<Ceil>));
  add("round", unary(Numbers, rounded<Round>));
  add("trunc fix", unary(Numbers, rounded<Trunc>));
  rules.add_elementwise("round", "decimals", unary(Floats, round_to_decimals));
  add("frac", unary(Floats, [](Value x) { return x - apply(Trunc, x); }));
  add("sign sgn", unary(Any, sign));
  add("square", square);
  add("reciprocal", unary(ToFloat, [](Value x) { return 1 / x; }));
  add("rsqrt", unary(ToFloat, [](Value x) { return 1 / sqrt(x); }));
  add("exp2 special_exp2", unary(ToFloat, [](Value x) { return pow(2, x); }));
  add("deg2rad", unary(ToFloat, [](Value x) { return x * (pi / 180); }));
  add("rad2deg", unary(ToFloat, [](Value x) { return x * (180 / pi); }));
  add("sinc special_sinc", unary(ToFloat, sinc));
  add("logit special_logit", unary(ToFloat, logit));
  add("special_ndtr", unary(ToFloat, normal_distribution));
  add("nan_to_num", nan_to_num);
}

}  // namespace glow::aten
