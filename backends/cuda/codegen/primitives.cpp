#include "backends/cuda/codegen/primitives.h"

#include "backends/cuda/codegen/source.h"

namespace glow::cuda {
namespace {

std::string cast(const std::string& x, DType from, DType to) {
  if (from == to) return x;
  if (is_half(from))
    return cast(text(from == DType::F16 ? "from_f16(" : "from_bf16(", x, ')'), DType::F32, to);
  if (is_half(to))
    return text(to == DType::F16 ? "to_f16(" : "to_bf16(", cast(x, from, DType::F32), ')');
  if (to == DType::Bool) return text("(u8)(", x, " != 0)");
  if (is_float(from) && !is_float(to)) {
    const bool wide = to == DType::I64 || to == DType::U8;
    return text('(', type_name(to), ')', wide ? "to_i64(" : "to_i32(", x, ')');
  }
  return text('(', type_name(to), ")(", x, ')');
}

// Signed overflow is undefined in C++, so whatever may wrap is done without a sign.
std::string integer_arithmetic(ScalarOp op, DType dtype, const std::array<std::string, 3>& in) {
  using enum ScalarOp;
  const auto& [a, b, c] = in;
  const char* plain = dtype == DType::I64 ? "(u64)" : "(u32)";
  const std::string x = plain + a, y = plain + b;
  const std::string shifts = text("(u64)", b, " < ", 8 * size_of(dtype));
  const std::string traps = text(b, " == 0", is_signed(dtype) ? text(" || ", b, " == -1") : "");
  switch (op) {
    case Neg: return "0 - " + x;
    case Abs: return is_signed(dtype) ? text(a, " < 0 ? 0 - ", x, " : ", x) : a;
    case Not: return dtype == DType::Bool ? a + " ^ 1" : '~' + x;
    case Add: return text(x, " + ", y);
    case Sub: return text(x, " - ", y);
    case Mul: return text(x, " * ", y);
    case MulAdd: return text(x, " * ", y, " + ", plain, c);
    case Div: return text(traps, " ? ", x, " * ", y, " : ", plain, '(', a, " / ", b, ')');
    case Rem: return text(traps, " ? 0 : ", a, " % ", b);
    case And: return text(a, " & ", b);
    case Or: return text(a, " | ", b);
    case Xor: return text(a, " ^ ", b);
    case Shl: return text(shifts, " ? ", x, " << ", b, " : 0");
    case Shr: return text(shifts, " ? ", a, " >> ", b, " : ", a, " < 0 ? -1 : 0");
    default: fail(info(op).name, " is no arithmetic on integers");
  }
}

std::string float_arithmetic(ScalarOp op, DType dtype, const std::array<std::string, 3>& in) {
  using enum ScalarOp;
  const auto& [a, b, c] = in;
  const auto call = [&](std::string_view function) {
    std::string arguments = a;
    for (int i = 1; i < info(op).arity; ++i) arguments += ", " + in[i];
    return text(function, dtype == DType::F32 ? "f(" : "(", arguments, ')');
  };
  switch (op) {
    case Neg: return '-' + a;
    case Add: return text(a, " + ", b);
    case Sub: return text(a, " - ", b);
    case Mul: return text(a, " * ", b);
    case Div: return dtype == DType::F32 ? text("divide(", a, ", ", b, ')') : text(a, " / ", b);
    case Abs: return call("fabs");
    case Round: return call("rint");
    case MulAdd: return call("fma");
    case NormalCdf:
      return dtype == DType::F32 ? text("fmaf(erff(", a, " * 0.70710678f), 0.5f, 0.5f)")
                                 : call("normcdf");
    // The IR names all the others as <math.h> does.
    default: return call(info(op).name);
  }
}

std::string untyped(ScalarOp op, DType from, DType to, const std::array<std::string, 3>& in) {
  using enum ScalarOp;
  const auto& [a, b, c] = in;
  switch (op) {
    case Bitcast: return text("bitcast<", type_name(to), ">(", a, ')');
    case Select: return text(a, " ? ", b, " : ", c);
    case Min: return text("least(", a, ", ", b, ')');
    case Max: return text("greatest(", a, ", ", b, ')');
    case Eq: return text(a, " == ", b);
    case Ne: return text(a, " != ", b);
    case Lt: return text(a, " < ", b);
    case Le: return text(a, " <= ", b);
    default: return (is_float(from) ? float_arithmetic : integer_arithmetic)(op, from, in);
  }
}

}  // namespace

std::string primitive(ScalarOp op, DType from, DType to,
                      const std::array<std::string, 3>& operands) {
  if (op == ScalarOp::Cast) return cast(operands[0], from, to);
  return text('(', type_name(to), ")(", untyped(op, from, to, operands), ')');
}

}  // namespace glow::cuda
