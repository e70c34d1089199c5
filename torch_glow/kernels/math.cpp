#include "torch_glow/kernels/math.h"

#include <array>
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

  // The same in double, with Taylor's series.
  InstrId wide_exp(InstrId x) {
    constexpr double kBiasedRounder = 0x1.8p52 + 2046;
    constexpr double kHigh = 0x1.62e42feep-1, kLow = 0x1.a39ef35793c76p-33;
    x = clamp(x, -1418.1, 710);
    const InstrId rounded = op(MulAdd, x, wide(std::numbers::log2e), wide(kBiasedRounder));
    const InstrId n = op(Sub, rounded, wide(kBiasedRounder));
    const InstrId r = op(MulAdd, n, wide(-kLow), op(MulAdd, n, wide(-kHigh), x));
    const InstrId power = polynomial(
        r, {1, 1, 1.0 / 2, 1.0 / 6, 1.0 / 24, 1.0 / 120, 1.0 / 720, 1.0 / 5040, 1.0 / 40320,
            1.0 / 362880, 1.0 / 3628800, 1.0 / 39916800, 1.0 / 479001600, 1.0 / 6227020800});
    const auto shifted = [&](int64_t bits) {
      return op(Shl, convert(Bitcast, rounded, DType::I64), constant(bits, DType::I64));
    };
    const InstrId half = op(And, shifted(51), constant(int64_t{0x7ff} << 52, DType::I64));
    const InstrId rest = op(Sub, shifted(52), half);
    return op(Mul, op(Mul, power, convert(Bitcast, half, DType::F64)),
              convert(Bitcast, rest, DType::F64));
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
      const InstrId tail = erfc(op(Mul, x, wide(-std::numbers::sqrt2 / 2)));
      return op(Mul, tail, wide(0.5));
    }
    const InstrId centred = odd_rational(
        clamp(x, -6, 6),
        {0.398942232, 0.0333722681, 0.00465085404, 0.000164322162, 6.36002733e-06, 2.33867326e-08},
        {1, 0.250317961, 0.028378712, 0.00185898412, 7.24003548e-05, 1.21659139e-06});
    return clamp(op(Add, centred, real(0.5)), 0, 1);
  }

  // In double, and reflected for negative numbers.
  InstrId log_gamma(InstrId given) {
    const InstrId x = convert(Cast, given, DType::F64), size = op(Abs, x);
    const InstrId whole = op(Round, size), rest = op(Sub, size, whole);
    const InstrId plain = positive_log_gamma(size, whole, rest);
    // Nearer to 0 both sides agree, and the product below would underflow.
    const InstrId negative = op(Lt, x, wide(-0x1p-70)), is_pole = op(Eq, size, whole);
    const InstrId product = op(Mul, op(Abs, scaled_sine(rest)), size);
    const InstrId reflected =
        op(Sub, op(Neg, wide_log(op(Select, is_pole, wide(1), product))), plain);
    const InstrId result =
        op(Select, negative, op(Select, is_pole, wide(kInfinity), reflected), plain);
    return convert(Cast, result, body_[given].dtype);
  }

  // Beyond this bound the result rounds to 0.
  InstrId erfc(InstrId x) {
    const DType dtype = body_[x].dtype;
    return unless(op(Lt, constant(dtype == DType::F32 ? 10.06 : 27.23, dtype), x), 0, Erfc, x);
  }

  InstrId from(double least, ScalarOp function, InstrId x) {
    return unless(op(Lt, x, constant(least, body_[x].dtype)), kNaN, function, x);
  }

 private:
  // glibc's vector functions go lane by lane outside their domain and where they underflow, which
  // is 10 times as slow.
  InstrId unless(InstrId outside, double instead, ScalarOp function, InstrId x) {
    const DType dtype = body_[x].dtype;
    const InstrId result = op(function, op(Select, outside, constant(1.0, dtype), x));
    return op(Select, outside, constant(instead, dtype), result);
  }

  // sin(pi x) / pi for x within 1/2 of 0, by Taylor's series.
  InstrId scaled_sine(InstrId x) {
    constexpr int kTerms = 11;
    std::array<double, kTerms> terms{1};
    for (int i = 1; i < kTerms; ++i)
      terms[i] = -terms[i - 1] * std::numbers::pi * std::numbers::pi / (2 * i * (2 * i + 1));
    return op(Mul, x, polynomial(op(Mul, x, x), terms));
  }

  // Of a double that is not negative. A call would spill every register.
  InstrId wide_log(InstrId x) {
    const auto word = [&](int64_t value) { return constant(value, DType::I64); };
    const InstrId tiny = op(Lt, x, wide(std::numeric_limits<double>::min()));
    const InstrId bits =
        convert(Bitcast, op(Select, tiny, op(Mul, x, wide(0x1p52)), x), DType::I64);
    // x = 2^e * (1 + f) as above, and log(1 + f) = 2 atanh(s).
    const InstrId e = op(Shr, op(Sub, bits, word(0x3fe6a09e667f3bcd)), word(52));
    const InstrId f =
        op(Sub, convert(Bitcast, op(Sub, bits, op(Shl, e, word(52))), DType::F64), wide(1));
    const InstrId n = op(Sub, convert(Cast, convert(Cast, e, DType::I32), DType::F64),
                         op(Select, tiny, wide(52), wide(0)));
    const InstrId s = op(Div, f, op(Add, f, wide(2))), square = op(Mul, s, s);
    const InstrId series = polynomial(square, {2.0 / 3, 2.0 / 5, 2.0 / 7, 2.0 / 9, 2.0 / 11,
                                               2.0 / 13, 2.0 / 15, 2.0 / 17, 2.0 / 19});
    const InstrId small = op(MulAdd, s, op(MulAdd, square, series, op(Neg, f)), f);
    const InstrId result = op(MulAdd, n, wide(std::numbers::ln2), small);
    return op(Select, op(Eq, x, wide(0)), wide(-kInfinity),
              op(Select, op(Lt, x, wide(kInfinity)), result, x));
  }

  // A small x = whole + rest is taken to 2 + rest by the recurrence, which keeps the roots at 1 and
  // 2 accurate. The others have Stirling's series.
  InstrId positive_log_gamma(InstrId x, InstrId whole, InstrId rest) {
    constexpr int kLastSmall = 8;
    const InstrId is_small = op(Le, whole, wide(kLastSmall)), rises = op(Lt, whole, wide(2));
    InstrId factor =
        op(Select, op(Eq, whole, wide(0)), op(MulAdd, x, x, x), op(Select, rises, x, wide(1)));
    for (int step = 1; step + 2 <= kLastSmall; ++step) {
      factor = op(Select, op(Lt, whole, wide(step + 2)), factor,
                  op(Mul, factor, op(Sub, x, wide(step))));
    }
    const InstrId logarithm = wide_log(op(Select, is_small, factor, x));
    const InstrId slope =
        polynomial(rest, {0.42278433509846713, 0.3224670334241132, -0.06735230105319563,
                          0.02058080842778338, -0.007385551028935545, 0.002890510330865901,
                          -0.0011927539009983087, 0.0005096695196526673, -0.00022315497746292723,
                          9.945761692157133e-05, -4.4923727564247656e-05, 2.050601970174762e-05,
                          -9.45628851510172e-06, 4.3828545383846665e-06, -1.9743106888421067e-06,
                          9.242852225162277e-07, -5.811277768921246e-07, 2.7475390051909663e-07});
    const InstrId small = op(MulAdd, rest, slope, op(Select, rises, op(Neg, logarithm), logarithm));
    const InstrId inverse = op(Div, wide(1), x);
    const InstrId series = polynomial(
        op(Mul, inverse, inverse),
        {1.0 / 12, -1.0 / 360, 1.0 / 1260, -1.0 / 1680, 1.0 / 1188, -691.0 / 360360, 1.0 / 156});
    const InstrId large =
        op(MulAdd, op(Sub, x, wide(0.5)), op(Sub, logarithm, wide(1)),
           op(MulAdd, series, inverse, wide((std::log(2 * std::numbers::pi) - 1) / 2)));
    return op(Select, is_small, small, large);
  }

  // x = n ln 2 + r. The first result holds n + bias in its low bits.
  std::pair<InstrId, InstrId> reduce_exponent(InstrId x, double bias) {
    const InstrId rounded = op(MulAdd, x, real(std::numbers::log2e), real(kRounder + bias));
    const InstrId n = op(Sub, rounded, real(kRounder + bias));
    const InstrId r = op(MulAdd, n, real(-kLn2Low), op(MulAdd, n, real(-kLn2High), x));
    return {convert(Bitcast, rounded, DType::I32), r};
  }

  template <typename Terms = Coefficients>
  InstrId polynomial(InstrId x, const Terms& coefficients) {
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
    const InstrId floored = op(Max, x, constant(low, body_[x].dtype));
    return op(Min, floored, constant(high, body_[x].dtype));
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
  InstrId wide(double value) { return constant(value, DType::F64); }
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
      if (instr.is_apply(Erf)) return expander.erf(x);
    }
    if (instr.is_apply(Exp)) return expander.wide_exp(x);
    if (instr.is_apply(Erfc)) return expander.erfc(x);
    if (instr.is_apply(Lgamma)) return expander.log_gamma(x);
    if (instr.is_apply(Log1p)) return expander.from(-1, Log1p, x);
    if (instr.is_apply(Log) || instr.is_apply(Log2) || instr.is_apply(Log10))
      return expander.from(0, instr.op, x);
    return append(into, std::move(instr));
  });
}

}  // namespace glow
