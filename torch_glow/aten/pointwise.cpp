#include "torch_glow/aten/pointwise.h"

namespace glow::aten {
namespace {

using Formula = std::function<Value(const Site&, const std::vector<Value>&)>;

bool accepts(Typing typing, DType dtype) {
  switch (typing) {
    case Typing::Numbers: return dtype != DType::Bool;
    case Typing::Floats: return is_float(dtype);
    case Typing::Integers: return is_integer(dtype);
    case Typing::Bits: return !is_float(dtype);
    default: return true;
  }
}

Rule pointwise(Typing typing, size_t arity, Formula formula) {
  return [typing, arity, formula = std::move(formula)](const Site& call) {
    std::vector<Ref> operands;
    for (size_t i = 0; i < arity; ++i) operands.push_back(call.tensor_at(i));
    const DType common = common_type(call, typing, operands);
    std::vector<Value> values;
    values.reserve(arity);
    for (Ref x : operands) values.push_back(x.computed(common));
    const DType dtype = typing == Typing::Predicate ? DType::Bool : common;
    return call.elementwise(formula(call, values), dtype, operands, common);
  };
}

}  // namespace

DType common_type(const Site& call, Typing typing, const std::vector<Ref>& operands) {
  const DType dtype = call.result_type(operands);
  decline_unless(accepts(typing, dtype), "it is not defined for ", dtype);
  return typing == Typing::ToFloat ? call.to_float(dtype) : dtype;
}

Rule unary(Typing typing, Value (*formula)(Value)) {
  return pointwise(typing, 1, [=](const Site&, const auto& x) { return formula(x[0]); });
}

Rule unary(Typing typing, Value (*formula)(const Site&, Value)) {
  return pointwise(typing, 1, [=](const Site& call, const auto& x) { return formula(call, x[0]); });
}

Rule binary(Typing typing, Value (*formula)(Value, Value)) {
  return pointwise(typing, 2, [=](const Site&, const auto& x) { return formula(x[0], x[1]); });
}

Rule binary(Typing typing, Value (*formula)(const Site&, Value, Value)) {
  return pointwise(typing, 2,
                   [=](const Site& call, const auto& x) { return formula(call, x[0], x[1]); });
}

Rule primitive(Typing typing, ScalarOp op) {
  return pointwise(typing, info(op).arity, [=](const Site&, const auto& x) { return map(op, x); });
}

Value constant_power(Value x, double exponent) {
  if (exponent == 0) return x.builder->fill(1.0, x.dtype(), x.shape());
  if (exponent == 1) return x;
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (exponent == 0.5) return sqrt(x);
  if (exponent == -0.5 || exponent == -1 || exponent == -2) return 1 / constant_power(x, -exponent);
  return pow(x, exponent);
}

Value numeric(Value x) { return x.dtype() == DType::Bool ? cast(x, DType::U8) : x; }

Scalar neutral(ScalarOp combine, DType dtype) { return scalar_of(identity(combine, dtype), dtype); }

ScalarOp fold_for(ScalarOp combine, DType dtype) {
  if (dtype != DType::Bool) return combine;
  return combine == ScalarOp::Add   ? ScalarOp::Max
         : combine == ScalarOp::Mul ? ScalarOp::Min
                                    : combine;
}

}  // namespace glow::aten
