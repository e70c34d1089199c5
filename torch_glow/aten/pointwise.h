// Makes the rule of a pointwise operator from its formula.
#pragma once

#include "torch_glow/aten/rules.h"
#include "torch_glow/ir/numbers.h"

namespace glow::aten {

// What an operator does with its operands' common dtype.
enum class Typing : uint8_t {
  Any,
  Numbers,    // Rejects Bool.
  Floats,     // Rejects all else.
  Integers,   // Rejects all else.
  Bits,       // Rejects floats.
  ToFloat,    // Turns integers and Bool into the default dtype.
  Predicate,  // Answers in Bool.
};

DType common_type(const Site& call, Typing typing, const std::vector<Ref>& operands);

// A formula gets the call's first arguments, converted to the common dtype's compute type.
Rule unary(Typing typing, Value (*formula)(Value));
Rule unary(Typing typing, Value (*formula)(const Site&, Value));
Rule binary(Typing typing, Value (*formula)(Value, Value));
Rule binary(Typing typing, Value (*formula)(const Site&, Value, Value));
// Unary or binary.
Rule primitive(Typing typing, ScalarOp op);

inline Value abs(Value x) { return apply(ScalarOp::Abs, x); }
inline Value exp(Value x) { return apply(ScalarOp::Exp, x); }
inline Value log(Value x) { return apply(ScalarOp::Log, x); }
inline Value log1p(Value x) { return apply(ScalarOp::Log1p, x); }
inline Value sqrt(Value x) { return apply(ScalarOp::Sqrt, x); }
inline Value floor(Value x) { return apply(ScalarOp::Floor, x); }
inline Value pow(Operand x, Operand y) { return apply(ScalarOp::Pow, {x, y}); }
inline Value is_nan(Value x) { return ne(x, x); }
inline Value clamp(Value x, Operand low, Operand high) { return minimum(maximum(x, low), high); }
// With multiplications or a root for the exponents for which eager uses them.
Value constant_power(Value x, double exponent);
// Bool as U8, on which there is arithmetic.
Value numeric(Value x);
// The number that leaves a fold unchanged.
Scalar neutral(ScalarOp combine, DType dtype);
// On Bool, a sum is any and a product is all.
ScalarOp fold_for(ScalarOp combine, DType dtype);

}  // namespace glow::aten
