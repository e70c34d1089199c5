#include "torch_glow/kernels/math.h"

#include <cmath>
#include <limits>
#include <numbers>
#include <ranges>
#include <span>

#include "torch_glow/ir/numbers.h"
#include "torch_glow/kernels/body_builder.h"

// The coefficients are minimax fits, lowest power first.

namespace glow {
namespace {

using enum ScalarOp;
using Coefficients = std::initializer_list<double>;

// ln 2, in a part that multiplies small integers exactly, and the rest.
constexpr double kLn2High = 0.693359375, kLn2Low = std::numbers::ln2 - kLn2High;

class Expander {
 public:
  explicit Expander(Body& body) : body_(body) {}

  InstrId exp(InstrId x) {
    // 2^n is applied in two halves, which reach subnormal results and infinity. At the lower bound
    // both are 0, so very negative arguments never pay for a subnormal product.
    const auto [biased, r] = reduce_exponent(clamp(x, -176, 89), 254);
    const InstrId power =
        polynomial(r, {1, 1, 0.49999994, 0.166665211, 0.041668389, 0.00836871564, 0.00138146023});
    const InstrId half = op(And, op(Shl, biased, integer(22)), integer(0x7f800000));
    const InstrId rest = op(Sub, op(Shl, biased, integer(23)), half);
    return op(Mul, op(Mul, power, as_float(half)), as_float(rest));
  }

  // The sum hides whatever is below 2^-24, so one factor 2^(n - 1) does.
  InstrId one_plus_exp(InstrId x) {
    const auto [biased, r] = reduce_exponent(clamp(x, -87.5, 89), 126);
    const InstrId twice =
        polynomial(r, {2, 1.999999404, 0.999983012, 0.333352744, 0.0837959274, 0.01658061706});
    return op(MulAdd, twice, as_float(op(Shl, biased, integer(23))), real(1));
  }

  InstrId log(InstrId x) {
    const InstrId tiny = op(Lt, x, real(std::numeric_limits<float>::min()));
    const InstrId bits =
        convert(Bitcast, op(Select, tiny, op(Mul, x, real(0x1p23)), x), DType::I32);
    // x = 2^e * (1 + f), with 1 + f between the square roots of 1/2 and 2.
    const InstrId e = op(Shr, op(Sub, bits, integer(0x3f3504f3)), integer(23));
    const InstrId f = op(Sub, as_float(op(Sub, bits, op(Shl, e, integer(23)))), real(1));
    const InstrId n = op(Sub, convert(Cast, e, DType::F32), op(Select, tiny, real(23), real(0)));
    const InstrId series =
        polynomial(f, {-0.499999881, 0.333333254, -0.250015825, 0.200019747, -0.166090816,
                       0.141818136, -0.132429853, 0.129044995, -0.0762186348});
    const InstrId small = op(MulAdd, op(Mul, f, f), series, op(Mul, n, real(kLn2Low)));
    const InstrId result = op(MulAdd, n, real(kLn2High), op(Add, f, small));
    const InstrId edge = op(Select, op(Eq, x, real(0)), real(-kInfinity), real(kNaN));
    return op(Select, op(Le, x, real(0)), edge, op(Select, op(Lt, x, real(kInfinity)), result, x));
  }

  // These three fits overshoot a little at the bound of x, so the last clamp gives the exact limit.
  InstrId tanh(InstrId x) {
    return clamp(odd_rational(clamp(x, -10, 10),
                              {1, 0.133810267, 0.00349559006, 2.06091117e-05, 1.33547005e-08},
                              {1, 0.467143416, 0.0258769896, 0.000328563794, 7.77657476e-07}),
                 -1, 1);
  }

  InstrId erf(InstrId x) {
    return clamp(
        odd_rational(
            clamp(x, -4.2, 4.2),
            {1.12837911, 0.189667463, 0.0526681729, 0.00373837445, 0.000285063026, 2.06647087e-06},
            {1, 0.501421213, 0.113819227, 0.0149143338, 0.00115738343, 3.82700382e-05}),
        -1, 1);
  }

  InstrId normal_cdf(InstrId x) {
    if (body_[x].dtype == DType::F64) {
      const InstrId tail = op(Erfc, op(Mul, x, constant(-std::numbers::sqrt2 / 2, DType::F64)));
      return op(Mul, tail, constant(0.5, DType::F64));
    }
    const InstrId centred = odd_rational(
        clamp(x, -6, 6),
        {0.398942232, 0.0333722681, 0.00465085404, 0.000164322162, 6.36002733e-06, 2.33867326e-08},
        {1, 0.250317961, 0.028378712, 0.00185898412, 7.24003548e-05, 1.21659139e-06});
    return clamp(op(Add, centred, real(0.5)), 0, 1);
  }

  // Stirling's series in double, from 6 further on, and reflected for negative numbers.
  InstrId log_gamma(InstrId narrow) {
    using std::numbers::pi;
    const auto wide = [&](double value) { return constant(value, DType::F64); };
    const InstrId x = convert(Cast, narrow, DType::F64), size = op(Abs, x);
    const InstrId z = op(Add, size, wide(6)), inverse = op(Div, wide(1), z);
    InstrId rising = size;
    for (int i = 1; i < 6; ++i) rising = op(Mul, rising, op(Add, size, wide(i)));
    const InstrId series = polynomial(
        op(Mul, inverse, inverse),
        {1.0 / 12, -1.0 / 360, 1.0 / 1260, -1.0 / 1680, 1.0 / 1188, -691.0 / 360360, 1.0 / 156});
    const InstrId stirling =
        op(MulAdd, op(Sub, z, wide(0.5)), op(Log, z),
           op(Sub, op(MulAdd, series, inverse, wide(std::log(2 * pi) / 2)), z));
    const InstrId negative = op(Lt, x, wide(0));
    const InstrId sine = op(Abs, op(Sin, op(Mul, op(Sub, x, op(Round, x)), wide(pi))));
    const InstrId reflected = op(Div, op(Mul, rising, wide(pi)), op(Mul, size, sine));
    const InstrId total = op(Sub, stirling, op(Log, op(Select, negative, reflected, rising)));
    const InstrId result = convert(Cast, op(Select, negative, op(Neg, total), total), DType::F32);
    const InstrId is_root = op(Or, op(Eq, narrow, real(1)), op(Eq, narrow, real(2)));
    return op(Select, op(Eq, op(Abs, narrow), real(kInfinity)), real(kInfinity),
              op(Select, is_root, real(0), result));
  }

  // glibc's vector functions go lane by lane outside their domain, which is 10 times as slow.
  InstrId from(double least, ScalarOp function, InstrId x) {
    const DType dtype = body_[x].dtype;
    const InstrId outside = op(Lt, x, constant(least, dtype));
    const InstrId result = op(function, op(Select, outside, constant(1.0, dtype), x));
    return op(Select, outside, constant(kNaN, dtype), result);
  }

 private:
  // x = n ln 2 + r. The first result holds n + bias in its low bits.
  std::pair<InstrId, InstrId> reduce_exponent(InstrId x, double bias) {
    const InstrId rounded = op(MulAdd, x, real(std::numbers::log2e), real(kRounder + bias));
    const InstrId n = op(Sub, rounded, real(kRounder + bias));
    const InstrId r = op(MulAdd, n, real(-kLn2Low), op(MulAdd, n, real(-kLn2High), x));
    return {convert(Bitcast, rounded, DType::I32), r};
  }

  InstrId polynomial(InstrId x, Coefficients coefficients) {
    InstrId sum = kNoInstr;
    for (double coefficient : coefficients | std::views::reverse) {
      const InstrId term = constant(coefficient, body_[x].dtype);
      sum = sum == kNoInstr ? term : op(MulAdd, sum, x, term);
    }
    return sum;
  }

  InstrId odd_rational(InstrId x, Coefficients above, Coefficients below) {
    const InstrId square = op(Mul, x, x);
    const InstrId numerator = op(Mul, x, polynomial(square, above));
    return op(Div, numerator, polynomial(square, below));
  }

  InstrId clamp(InstrId x, double low, double high) {
    const InstrId floored = op(Max, x, real(low));
    return op(Min, floored, real(high));
  }

  InstrId op(ScalarOp which, InstrId a, InstrId b = kNoInstr, InstrId c = kNoInstr) {
    return append(body_, application(body_, which, a, b, c));
  }
  InstrId convert(ScalarOp which, InstrId x, DType dtype) {
    return append(body_, {Instr::Kind::Apply, dtype, which, {x, kNoInstr, kNoInstr}});
  }
  InstrId constant(Scalar value, DType dtype) {
    return append(body_, {.dtype = dtype, .number = Literal::of(value, dtype).bits});
  }
  InstrId real(double value) { return constant(value, DType::F32); }
  InstrId integer(int64_t value) { return constant(value, DType::I32); }
  InstrId as_float(InstrId bits) { return convert(Bitcast, bits, DType::F32); }

  Body& body_;
};

// The x of an F32 instruction that is 1 + exp(x), or kNoInstr.
InstrId exponent_beside_one(const Body& body, const Instr& instr) {
  if (!instr.is_apply(Add) || instr.dtype != DType::F32) return kNoInstr;
  for (int side : {0, 1}) {
    const Instr &one = body[instr.operands[side]], &power = body[instr.operands[1 - side]];
    if (one.kind == Instr::Kind::Constant && Literal{one.number}.as_double() == 1 &&
        power.is_apply(Exp)) {
      return power.operands[0];
    }
  }
  return kNoInstr;
}

}  // namespace

Body expand_math(const Body& body) {
  const Body sigmoids = rebuild(body, [](Body& into, InstrId, Instr instr) {
    const InstrId x = exponent_beside_one(into, instr);
    return x == kNoInstr ? append(into, std::move(instr)) : Expander(into).one_plus_exp(x);
  });
  return rebuild(without_dead_instrs(sigmoids), [](Body& into, InstrId, Instr instr) {
    Expander expander(into);
    const InstrId x = instr.operands[0];
    if (instr.is_apply(NormalCdf)) return expander.normal_cdf(x);
    if (instr.dtype == DType::F32) {
      if (instr.is_apply(Exp)) return expander.exp(x);
      if (instr.is_apply(Log)) return expander.log(x);
      if (instr.is_apply(Tanh)) return expander.tanh(x);
      if (instr.is_apply(Lgamma)) return expander.log_gamma(x);
      if (instr.is_apply(Erf)) return expander.erf(x);
    }
    if (instr.is_apply(Log1p)) return expander.from(-1, Log1p, x);
    if (instr.is_apply(Log) || instr.is_apply(Log2) || instr.is_apply(Log10))
      return expander.from(0, instr.op, x);
    return append(into, std::move(instr));
  });
}

}  // namespace glow
