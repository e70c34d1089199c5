#include "backends/interpreter/primitives.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "torch_glow/ir/error.h"

namespace glow::interpreter {

// A double has more than twice a float's digits, so rounding a sum, product, quotient or root to
// double and then to float equals rounding it once.
double primitive(ScalarOp op, double a, double b, double c) {
  using enum ScalarOp;
  switch (op) {
    case Cast: return a;
    case Neg: return -a;
    case Abs: return std::fabs(a);
    case Floor: return std::floor(a);
    case Ceil: return std::ceil(a);
    case Round: return std::nearbyint(a);
    case Trunc: return std::trunc(a);
    case Sqrt: return std::sqrt(a);
    case Exp: return std::exp(a);
    case Expm1: return std::expm1(a);
    case Log: return std::log(a);
    case Log1p: return std::log1p(a);
    case Log2: return std::log2(a);
    case Log10: return std::log10(a);
    case Sin: return std::sin(a);
    case Cos: return std::cos(a);
    case Tan: return std::tan(a);
    case Asin: return std::asin(a);
    case Acos: return std::acos(a);
    case Atan: return std::atan(a);
    case Sinh: return std::sinh(a);
    case Cosh: return std::cosh(a);
    case Tanh: return std::tanh(a);
    case Asinh: return std::asinh(a);
    case Acosh: return std::acosh(a);
    case Atanh: return std::atanh(a);
    case Erf: return std::erf(a);
    case Erfc: return std::erfc(a);
    case Lgamma: {
      int sign = 0;  // std::lgamma writes the sign to a global, and so is not safe in threads.
      return lgamma_r(a, &sign);
    }
    case NormalCdf: return std::erfc(-a / std::numbers::sqrt2) / 2;
    case Add: return a + b;
    case Sub: return a - b;
    case Mul: return a * b;
    case Div: return a / b;
    case Rem: return std::fmod(a, b);
    case Min: return std::isunordered(a, b) ? a + b : std::min(a, b);
    case Max: return std::isunordered(a, b) ? a + b : std::max(a, b);
    case Pow: return std::pow(a, b);
    case Atan2: return std::atan2(a, b);
    case Hypot: return std::hypot(a, b);
    case CopySign: return std::copysign(a, b);
    case Eq: return a == b;
    case Ne: return a != b;
    case Lt: return a < b;
    case Le: return a <= b;
    case MulAdd: return a * b + c;
    case Bitcast:
    case Select:
    case Not:
    case And:
    case Or:
    case Xor:
    case Shl:
    case Shr: break;
  }
  fail(info(op).name, " is no arithmetic on floats");
}

// Narrow operands are extended by their sign, so the low bits of each result are the narrow one.
int64_t primitive(ScalarOp op, int64_t a, int64_t b, int64_t c) {
  using enum ScalarOp;
  const auto x = static_cast<uint64_t>(a), y = static_cast<uint64_t>(b);
  const auto wrap = [](uint64_t bits) { return static_cast<int64_t>(bits); };
  switch (op) {
    case Cast: return a;
    case Neg: return wrap(-x);
    case Abs: return a < 0 ? wrap(-x) : a;
    case Not: return ~a;
    case Add: return wrap(x + y);
    case Sub: return wrap(x - y);
    case Mul: return wrap(x * y);
    case Div: return b == 0 || b == -1 ? wrap(x * y) : a / b;
    case Rem: return b == 0 || b == -1 ? 0 : a % b;
    case Min: return std::min(a, b);
    case Max: return std::max(a, b);
    case And: return a & b;
    case Or: return a | b;
    case Xor: return a ^ b;
    case Shl: return y < 64 ? wrap(x << y) : 0;
    case Shr: return a >> std::min<uint64_t>(y, 63);
    case Eq: return a == b;
    case Ne: return a != b;
    case Lt: return a < b;
    case Le: return a <= b;
    case MulAdd: return wrap(x * y + static_cast<uint64_t>(c));
    default: fail(info(op).name, " is no arithmetic on integers");
  }
}

}  // namespace glow::interpreter
