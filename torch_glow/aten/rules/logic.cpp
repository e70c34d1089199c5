// Comparisons, logical and bitwise operators, and selection by a mask.
#include "torch_glow/aten/pointwise.h"

namespace glow::aten {
namespace {

using enum ScalarOp;

template <ScalarOp Connective>
Value logical(Value a, Value b) {
  return map(Connective, {cast(a, DType::Bool), cast(b, DType::Bool)});
}

Value is_value(Value x, double value) {
  return is_float(x.dtype()) ? eq(x, value) : x.builder->fill(false, DType::Bool);
}

Value is_infinite(Value x) { return is_value(is_float(x.dtype()) ? abs(x) : x, kInfinity); }

Value sign_bit(Value x) { return lt(is_float(x.dtype()) ? apply(CopySign, {1, x}) : x, 0); }

Value condition_of(Ref mask) {
  decline_unless(mask.dtype() == DType::Bool, "expected a bool mask, but got ", mask.dtype());
  return mask.value();
}

Returns choose(const Site& call) {
  const Ref condition = call.tensor("condition"), a = call.tensor("self"), b = call.tensor("other");
  const DType dtype = call.result_type({a, b});
  for (const char* name : {"self", "other"}) {
    if (!call.is_tensor(name)) checked(call.scalar(name), dtype);
  }
  return call.elementwise(where(condition_of(condition), a.to(dtype), b.to(dtype)), dtype,
                          {condition, a, b});
}

Returns masked_fill(const Site& call) {
  const Ref x = call.self();
  const Value filler = call.filler("value", x.dtype());
  return call.fresh(where(condition_of(call.tensor("mask")), filler, x.value()), x.dtype());
}

}  // namespace

void add_logic_rules(Rules& rules) {
  using enum Typing;
  constexpr std::string_view kForms = "Tensor Scalar";
  rules.add_elementwise("eq", kForms, primitive(Predicate, Eq));
  rules.add_elementwise("ne not_equal", kForms, primitive(Predicate, Ne));
  rules.add_elementwise("lt less", kForms, primitive(Predicate, Lt));
  rules.add_elementwise("le less_equal", kForms, primitive(Predicate, Le));
  rules.add_elementwise("gt greater", kForms,
                        binary(Predicate, [](Value a, Value b) { return gt(a, b); }));
  rules.add_elementwise("ge greater_equal", kForms,
                        binary(Predicate, [](Value a, Value b) { return ge(a, b); }));

  rules.add_elementwise("logical_and", "default", binary(Predicate, logical<And>));
  rules.add_elementwise("logical_or", "default", binary(Predicate, logical<Or>));
  rules.add_elementwise("logical_xor", "default", binary(Predicate, logical<Xor>));
  rules.add_elementwise("logical_not", "default",
                        unary(Predicate, [](Value x) { return eq(x, 0); }));

  constexpr std::string_view kBitForms = "Tensor Scalar Tensor_Scalar Scalar_Tensor";
  rules.add_elementwise("bitwise_and __and__", kBitForms, primitive(Bits, And));
  rules.add_elementwise("bitwise_or __or__", kBitForms, primitive(Bits, Or));
  rules.add_elementwise("bitwise_xor __xor__", kBitForms, primitive(Bits, Xor));
  rules.add_elementwise("bitwise_left_shift __lshift__", kBitForms, primitive(Integers, Shl));
  rules.add_elementwise("bitwise_right_shift __rshift__", kBitForms, primitive(Integers, Shr));
  rules.add_elementwise("bitwise_not", "default", primitive(Bits, Not));

  rules.add("isnan", "default", unary(Predicate, is_nan));
  rules.add("isinf", "default", unary(Predicate, is_infinite));
  rules.add("isfinite", "default",
            unary(Predicate, [](Value x) { return ~(is_infinite(x) | is_nan(x)); }));
  rules.add("isposinf", "default",
            unary(Predicate, [](Value x) { return is_value(x, kInfinity); }));
  rules.add("isneginf", "default",
            unary(Predicate, [](Value x) { return is_value(x, -kInfinity); }));
  rules.add("signbit", "default", unary(Predicate, sign_bit));

  rules.add("where", "self ScalarSelf ScalarOther Scalar", choose);
  rules.add_elementwise("masked_fill", kForms, masked_fill);
}

}  // namespace glow::aten
