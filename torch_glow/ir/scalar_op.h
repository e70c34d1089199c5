#pragma once

#include <cstdint>
#include <string_view>

namespace glow {

// The operand types that a primitive accepts. None but Cast and Select accepts a half type.
enum class Domain : uint8_t { Any, Ordered, Number, Float, Integer, Bits };

// The scalar primitives: (enumerator, name, operand count, domain, cost in simple instructions).
// Operands share one dtype, but for the Bool that Select takes first. Float primitives follow IEEE
// 754 and C's <math.h> function of the same name; integers wrap. Beyond that:
//   Cast       to Bool is `!= 0`; from a float to an integer truncates, through I64 for U8, and
//              through I32 for I8 and I16; out of range it gives that type's minimum, as x86 does.
//              F64 reaches a half type through F32.
//   Bitcast    between types of one size.
//   Not        is logical on Bool and bitwise on integers.
//   Round      takes ties to even.
//   NormalCdf  is (1 + erf(x / sqrt 2)) / 2, to an absolute error.
//   Div, Rem   truncate. Integers never trap: a divisor of 0 gives any value; MIN / -1 is MIN.
//   Min, Max   give NaN when either operand is NaN.
//   Shl, Shr   by a negative count or by the width or more shift every bit out.
//   MulAdd     is a * b + c, rounded once or twice. A Mul is fused only into a Reduce.
#define GLOW_SCALAR_OPS(X)                 \
  X(Cast, "cast", 1, Any, 1)               \
  X(Bitcast, "bitcast", 1, Number, 0)      \
  X(Neg, "neg", 1, Number, 1)              \
  X(Abs, "abs", 1, Number, 1)              \
  X(Not, "not", 1, Bits, 1)                \
  X(Floor, "floor", 1, Float, 1)           \
  X(Ceil, "ceil", 1, Float, 1)             \
  X(Round, "round", 1, Float, 1)           \
  X(Trunc, "trunc", 1, Float, 1)           \
  X(Sqrt, "sqrt", 1, Float, 8)             \
  X(Exp, "exp", 1, Float, 14)              \
  X(Expm1, "expm1", 1, Float, 30)          \
  X(Log, "log", 1, Float, 24)              \
  X(Log1p, "log1p", 1, Float, 30)          \
  X(Log2, "log2", 1, Float, 30)            \
  X(Log10, "log10", 1, Float, 30)          \
  X(Sin, "sin", 1, Float, 30)              \
  X(Cos, "cos", 1, Float, 30)              \
  X(Tan, "tan", 1, Float, 40)              \
  X(Asin, "asin", 1, Float, 40)            \
  X(Acos, "acos", 1, Float, 40)            \
  X(Atan, "atan", 1, Float, 40)            \
  X(Sinh, "sinh", 1, Float, 40)            \
  X(Cosh, "cosh", 1, Float, 40)            \
  X(Tanh, "tanh", 1, Float, 20)            \
  X(Asinh, "asinh", 1, Float, 60)          \
  X(Acosh, "acosh", 1, Float, 60)          \
  X(Atanh, "atanh", 1, Float, 60)          \
  X(Erf, "erf", 1, Float, 24)              \
  X(Erfc, "erfc", 1, Float, 60)            \
  X(Lgamma, "lgamma", 1, Float, 200)       \
  X(NormalCdf, "normal_cdf", 1, Float, 18) \
  X(Add, "add", 2, Number, 1)              \
  X(Sub, "sub", 2, Number, 1)              \
  X(Mul, "mul", 2, Number, 1)              \
  X(Div, "div", 2, Number, 6)              \
  X(Rem, "fmod", 2, Number, 60)            \
  X(Min, "min", 2, Ordered, 1)             \
  X(Max, "max", 2, Ordered, 1)             \
  X(Pow, "pow", 2, Float, 60)              \
  X(Atan2, "atan2", 2, Float, 60)          \
  X(Hypot, "hypot", 2, Float, 30)          \
  X(CopySign, "copysign", 2, Float, 2)     \
  X(And, "and", 2, Bits, 1)                \
  X(Or, "or", 2, Bits, 1)                  \
  X(Xor, "xor", 2, Bits, 1)                \
  X(Shl, "shl", 2, Integer, 1)             \
  X(Shr, "shr", 2, Integer, 1)             \
  X(Eq, "eq", 2, Ordered, 1)               \
  X(Ne, "ne", 2, Ordered, 1)               \
  X(Lt, "lt", 2, Ordered, 1)               \
  X(Le, "le", 2, Ordered, 1)               \
  X(Select, "select", 3, Any, 1)           \
  X(MulAdd, "mul_add", 3, Number, 1)

enum class ScalarOp : uint8_t {
#define GLOW_ENUMERATOR(id, ...) id,
  GLOW_SCALAR_OPS(GLOW_ENUMERATOR)
#undef GLOW_ENUMERATOR
};

struct ScalarOpInfo {
  std::string_view name;
  int arity;
  Domain domain;
  int cost;
};

inline constexpr ScalarOpInfo kScalarOps[] = {
#define GLOW_ROW(id, name, arity, domain, cost) {name, arity, Domain::domain, cost},
    GLOW_SCALAR_OPS(GLOW_ROW)
#undef GLOW_ROW
};

constexpr const ScalarOpInfo& info(ScalarOp op) { return kScalarOps[static_cast<int>(op)]; }
constexpr bool is_comparison(ScalarOp op) { return op >= ScalarOp::Eq && op <= ScalarOp::Le; }

}  // namespace glow
