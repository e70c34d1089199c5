// The instructions that touch only registers. Those that hardware approximates are exact here.
#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>

#include "tests/emulator/memory.h"
#include "tests/emulator/ptx.h"
#include "torch_glow/ir/error.h"

namespace glow::emulator {
namespace {

using U = uint64_t;
using S = int64_t;
using Wide = __int128;

// `compute` takes the bits of up to four sources.
template <typename Compute>
Operation lanewise(const Instruction& in, Compute compute) {
  std::array<int, 5> at{};
  for (size_t i = 0; i < in.operands.size(); ++i) at.at(i) = in.operands[i].at(0);
  return [at, compute](Register* r, uint32_t mask) {
    U* to = r[at[0]].data();
    const U *a = r[at[1]].data(), *b = r[at[2]].data(), *c = r[at[3]].data(), *d = r[at[4]].data();
    for_each_lane(mask, [&](int l) { to[l] = compute(a[l], b[l], c[l], d[l]); });
  };
}

#define GLOW_BITS(expression)                                                                    \
  lanewise(in, [=](U a, [[maybe_unused]] U b, [[maybe_unused]] U c, [[maybe_unused]] U d) -> U { \
    return expression;                                                                           \
  })

template <typename T>
T real(U bits) {
  return std::bit_cast<T>(static_cast<std::conditional_t<sizeof(T) == 4, uint32_t, U>>(bits));
}
U bits_of(float x) { return std::bit_cast<uint32_t>(x); }
U bits_of(double x) { return std::bit_cast<U>(x); }

Operation rounded(const Instruction& in, Operation operation) {
  const int mode = in.has("rz")   ? FE_TOWARDZERO
                   : in.has("rm") ? FE_DOWNWARD
                   : in.has("rp") ? FE_UPWARD
                                  : FE_TONEAREST;
  if (mode == FE_TONEAREST) return operation;
  return [mode, operation = std::move(operation)](Register* r, uint32_t mask) {
    std::fesetround(mode);
    operation(r, mask);
    std::fesetround(FE_TONEAREST);
  };
}

template <typename T>
T flushed(T x) {
  return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(T{0}, x) : x;
}

template <typename T>
T saturated(T x) {
  return x > 0 ? std::min(x, T{1}) : 0;
}

// Orders -0 before 0.
template <typename T>
T extreme(T a, T b, bool greatest, bool keeps_nan) {
  if (std::isunordered(a, b)) return keeps_nan ? a + b : (std::isnan(a) ? b : a);
  return (a == b ? std::signbit(a) : a < b) == greatest ? b : a;
}

template <typename T>
Operation float_operation(const Instruction& in) {
  const bool flushes = in.has("ftz"), saturates = in.has("sat"), keeps_nan = in.has("NaN");
  const auto make = [&](auto f) {
    if (!flushes && !saturates)
      return rounded(in, GLOW_BITS(bits_of(T(f(real<T>(a), real<T>(b), real<T>(c))))));
    const auto tidy = [=](T x) { return flushes ? flushed(x) : x; };
    return rounded(in, lanewise(in, [=](U a, U b, U c, U) {
                     const T result = tidy(f(tidy(real<T>(a)), tidy(real<T>(b)), tidy(real<T>(c))));
                     return bits_of(saturates ? saturated(result) : result);
                   }));
  };
#define GLOW_CASE(word, expression) \
  if (in.name == word)              \
  return make([=](T x, [[maybe_unused]] T y, [[maybe_unused]] T z) { return expression; })
  GLOW_CASE("add", x + y);
  GLOW_CASE("sub", x - y);
  GLOW_CASE("mul", x * y);
  GLOW_CASE("div", x / y);
  GLOW_CASE("fma", std::fma(x, y, z));
  GLOW_CASE("neg", -x);
  GLOW_CASE("abs", std::abs(x));
  GLOW_CASE("min", extreme(x, y, false, keeps_nan));
  GLOW_CASE("max", extreme(x, y, true, keeps_nan));
  GLOW_CASE("copysign", std::copysign(y, x));
  GLOW_CASE("rcp", 1 / x);
  GLOW_CASE("sqrt", std::sqrt(x));
  GLOW_CASE("rsqrt", 1 / std::sqrt(x));
  GLOW_CASE("ex2", std::exp2(x));
  GLOW_CASE("lg2", std::log2(x));
#undef GLOW_CASE
  fail("the emulator does not know ", in.text);
}

// Sums that take a carry in or give one out.
Operation with_carry(const Instruction& in, Type type) {
  const bool takes = in.name.ends_with('c'), gives = in.has("cc"), high = in.has("hi");
  const bool subtracts = in.name.starts_with("sub"), multiplies = in.name.starts_with("mad");
  const Type plain{'u', type.bits};
  return [=, at = in.operands](Register* r, uint32_t mask) {
    for_each_lane(mask, [&](int l) {
      const auto source = [&](size_t i) -> unsigned __int128 {
        return extended(r[at[i][0]][l], plain);
      };
      unsigned __int128 a = source(1), b = source(2);
      if (multiplies) {
        a = extended(a * b >> (high ? type.bits : 0), plain);
        b = source(3);
      }
      b += takes ? r[kCarry][l] : 0;
      const unsigned __int128 sum = subtracts ? a - b : a + b;
      r[at[0][0]][l] = sum;
      if (gives) r[kCarry][l] = sum >> type.bits & 1;
    });
  };
}

U permuted(U low, U high, U selectors) {
  const U bytes = high << 32 | static_cast<uint32_t>(low);
  U result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    U byte = bytes >> 8 * (selectors & 7) & 0xff;
    if ((selectors & 8) != 0) byte = (byte >> 7) * 0xff;
    result |= byte << 8 * i;
  }
  return result;
}

Operation integer_operation(const Instruction& in, Type type) {
  const std::string& name = in.name;
  if (in.has("cc") || name == "addc" || name == "subc" || name == "madc")
    return with_carry(in, type);
  const auto x = [type](U bits) { return extended(bits, type); };
  const auto value = [type](U bits) -> Wide {
    bits = extended(bits, type);
    return type.kind == 's' ? Wide{static_cast<S>(bits)} : Wide{bits};
  };
  const auto ones = [](U count) { return count >= 64 ? ~U{0} : (U{1} << count) - 1; };
  const uint32_t width = type.bits;
  if (name == "add") return GLOW_BITS(a + b);
  if (name == "sub") return GLOW_BITS(a - b);
  if (name == "mul" || name == "mad") {
    const U adds = name == "mad";
    if (!in.has("hi")) return GLOW_BITS(x(a) * x(b) + c * adds);
    return GLOW_BITS((static_cast<unsigned __int128>(value(a)) * value(b) >> width) + c * adds);
  }
  if (name == "div") return GLOW_BITS(x(b) == 0 ? -1 : value(a) / value(b));
  if (name == "rem") return GLOW_BITS(x(b) == 0 ? -1 : value(a) % value(b));
  if (name == "neg") return GLOW_BITS(-a);
  if (name == "abs") return GLOW_BITS(value(a) < 0 ? -a : a);
  if (name == "min") return GLOW_BITS(value(a) < value(b) ? a : b);
  if (name == "max") return GLOW_BITS(value(a) > value(b) ? a : b);
  if (name == "and") return GLOW_BITS(a & b);
  if (name == "or") return GLOW_BITS(a | b);
  if (name == "xor") return GLOW_BITS(a ^ b);
  if (name == "not") return GLOW_BITS(~a);
  if (name == "shl") return GLOW_BITS(static_cast<uint32_t>(b) >= width ? 0 : a << (b & 63));
  if (name == "shr") return GLOW_BITS(value(a) >> std::min<uint32_t>(b, width));
  if (name == "clz") return GLOW_BITS(std::countl_zero(x(a)) - (64 - width));
  if (name == "prmt" && in.modifiers.size() == 1) return GLOW_BITS(permuted(a, b, c));
  if (name == "bfi")
    return GLOW_BITS((b & ~(ones(d & 255) << (c & 63))) | (a & ones(d & 255)) << (c & 63));
  if (name == "bfe") {
    return GLOW_BITS((c & 255) == 0 ? 0
                                    : extended(value(a) >> std::min<U>(b & 255, 64),
                                               {type.kind, std::min<int>(c & 255, 64)}));
  }
  if (name == "dp2a" || name == "dp4a") {
    const int count = name == "dp2a" ? 2 : 4, first = in.has("hi") ? 2 : 0;
    const Type left{type.kind, 32 / count}, right{in.types.at(1).kind, 8};
    return lanewise(in, [=](U a, U b, U c, U) {
      for (int i = 0; i < count; ++i)
        c += extended(a >> i * left.bits, left) * extended(b >> 8 * (first + i), right);
      return c;
    });
  }
  if (name == "popc") return GLOW_BITS(std::popcount(x(a)));
  if (name == "shf") {
    const bool left = in.has("l"), wraps = in.has("wrap");
    return lanewise(in, [=](U a, U b, U c, U) {
      const U both = b << 32 | x(a), count = wraps ? c & 31 : std::min<U>(x(c), 32);
      return left ? both << count >> 32 : both >> count;
    });
  }
  fail("the emulator does not know ", in.text);
}

Operation comparison(const Instruction& in, Type type) {
  // For each test, whether it holds when a is less, equal, greater, or unordered.
  static const std::map<std::string, int> tests{
      {"lt", 1},   {"eq", 2},   {"le", 3},  {"gt", 4},   {"ne", 5},   {"ge", 6},
      {"num", 7},  {"nan", 8},  {"ltu", 9}, {"equ", 10}, {"leu", 11}, {"gtu", 12},
      {"neu", 13}, {"geu", 14}, {"lo", 1},  {"ls", 3},   {"hi", 4},   {"hs", 6}};
  ensure(in.operands.size() == 3 && in.operands[0].size() == 1, "the emulator does not know ",
         in.text);
  const int holds = tests.at(in.modifiers.at(0));
  const auto test = [holds](auto a, auto b) {
    return holds >> (a < b ? 0 : a == b ? 1 : a > b ? 2 : 3) & 1;
  };
  if (type.kind == 'f' && type.bits == 64) return GLOW_BITS(test(real<double>(a), real<double>(b)));
  if (type.kind == 'f') return GLOW_BITS(test(real<float>(a), real<float>(b)));
  if (type.kind == 's')
    return GLOW_BITS(test(static_cast<S>(extended(a, type)), static_cast<S>(extended(b, type))));
  return GLOW_BITS(test(extended(a, type), extended(b, type)));
}

Operation conversion(const Instruction& in) {
  const Type to = in.types.at(0), from = in.types.at(1);
  const auto is_real = [](Type type) {
    return type.kind == 'f' || type.kind == 'B' || type.kind == 'T';
  };
  const bool saturates = in.has("sat");
  if (!is_real(from)) {
    ensure(!saturates, "the emulator does not know ", in.text);
    if (!is_real(to)) return GLOW_BITS(extended(extended(a, from), to));
    const auto convert = [to](auto n) {
      return to.bits == 64 ? bits_of(static_cast<double>(n)) : bits_of(static_cast<float>(n));
    };
    return rounded(in, GLOW_BITS(from.kind == 's' ? convert(static_cast<S>(extended(a, from)))
                                                  : convert(extended(a, from))));
  }
  const char whole = in.has("rni")   ? 'n'
                     : in.has("rzi") ? 'z'
                     : in.has("rmi") ? 'm'
                     : in.has("rpi") ? 'p'
                                     : ' ';
  return rounded(in, lanewise(in, [=](U a, U, U, U) -> U {
                   double x = from.bits == 64    ? real<double>(a)
                              : from.bits == 32  ? real<float>(a)
                              : from.kind == 'B' ? from_bf16(a)
                                                 : from_f16(a);
                   if (whole != ' ')
                     x = whole == 'n'   ? std::nearbyint(x)
                         : whole == 'z' ? std::trunc(x)
                         : whole == 'm' ? std::floor(x)
                                        : std::ceil(x);
                   if (!is_real(to)) {
                     const Wide limit = Wide{1} << (to.bits - (to.kind == 's' ? 1 : 0));
                     if (std::isnan(x)) return 0;
                     return std::clamp<Wide>(static_cast<Wide>(std::clamp(x, -0x1p65, 0x1p65)),
                                             to.kind == 's' ? -limit : 0, limit - 1);
                   }
                   if (saturates) x = saturated(x);
                   if (to.bits == 64) return bits_of(x);
                   const auto single = static_cast<float>(x);
                   if (to.bits == 32) return bits_of(to.kind == 'T' ? to_tf32(single) : single);
                   return to.kind == 'B' ? to_bf16(single) : to_f16(single);
                 }));
}

// A move also packs a vector into a register, or unpacks one.
Operation move(const Instruction& in, Type type) {
  const std::vector<int> to = in.operands[0], from = in.operands[1];
  if (to.size() == 1 && from.size() == 1) return GLOW_BITS(a);
  const Type part{'u', type.bits / static_cast<int>(to.size() * from.size())};
  return [=](Register* r, uint32_t mask) {
    for_each_lane(mask, [&](int l) {
      U whole = from.size() == 1 ? r[from[0]][l] : 0;
      for (size_t i = 0; from.size() > 1 && i < from.size(); ++i)
        whole |= extended(r[from[i]][l], part) << i * part.bits;
      for (size_t i = 0; i < to.size(); ++i) r[to[i]][l] = whole >> i * part.bits;
    });
  };
}

}  // namespace

Operation operation_for(const Instruction& in) {
  ensure(!in.types.empty(), "the emulator does not know ", in.text);
  const Type type = in.types[0];
  if (in.name == "mov") return move(in, type);
  if (in.name == "selp") return GLOW_BITS((c & 1) != 0 ? a : b);
  if (in.name == "setp") return comparison(in, type);
  if (in.name == "cvt") return conversion(in);
  if (in.name == "cvta") {
    const U window = in.has("shared") ? kSharedWindow : in.has("local") ? kLocalWindow : 0;
    return in.has("to") ? GLOW_BITS(a - window) : GLOW_BITS(a + window);
  }
  if (type.kind != 'f') return integer_operation(in, type);
  ensure(type.bits >= 32, "the emulator does not know ", in.text);
  return type.bits == 64 ? float_operation<double>(in) : float_operation<float>(in);
}

}  // namespace glow::emulator
