#include "torch_glow/ir/quantized.h"

#include <limits>

#include "torch_glow/ir/error.h"
#include "torch_glow/ir/movement.h"
#include "torch_glow/ir/numbers.h"

namespace glow {
namespace {

constexpr int64_t kMostRounded = 1 << 21;

// Sums of so many products of two differences of codes are exact in F32, and in I32.
constexpr int64_t kLargestProduct = int64_t{255} * 255;
constexpr int64_t kMostFloatTerms = (1 << 24) / kLargestProduct;
constexpr int64_t kMostIntegerTerms = std::numeric_limits<int32_t>::max() / kLargestProduct;
// Narrower groups would leave an integer tile mostly empty.
constexpr int64_t kLeastGroupWidth = 16;

std::optional<int64_t> filling_of(Value integers) {
  const auto* fill = integers.node().as<op::Fill>();
  return fill != nullptr ? std::optional(fill->value.bits) : std::nullopt;
}

bool is_zero(Value integers) { return filling_of(integers) == 0; }

// The same numbers, with codes of the other signedness if need be.
Quantized with_codes_of(DType dtype, const Quantized& x) {
  if (x.codes.dtype() == dtype) return x;
  const int shift = dtype == DType::U8 ? 128 : -128;
  const std::optional<int64_t> known = filling_of(x.zero_point);
  return {cast(cast(x.codes, DType::I32) + shift, dtype), x.scale,
          known ? x.codes.builder->fill(*known + shift, DType::I32) : x.zero_point + shift};
}

Axes depth_axes(const Op& contraction, int64_t rank) {
  if (std::holds_alternative<op::MatMul>(contraction)) return {rank - 2};
  return axes_from(2, rank);
}

int64_t depth_of(const Op& contraction, const Shape& weights) {
  int64_t depth = 1;
  for (int64_t axis : depth_axes(contraction, std::ssize(weights))) depth *= weights[axis];
  return depth;
}

// The sums of (x - zero_point) * weights.
Value centred_sums(const Op& contraction, Value x, Value zero_point, Value weights) {
  std::vector operands{x, weights};
  if (std::holds_alternative<op::Conv>(contraction)) {
    // A table is in memory without a kernel that stores it.
    const std::optional<int64_t> known = filling_of(zero_point);
    operands.push_back(
        known ? x.builder->constant({DType::U8, {}}, std::vector{static_cast<uint8_t>(*known)})
              : cast(zero_point, DType::U8));
  }
  const Value sums = x.builder->add(contraction, operands);
  if (is_zero(zero_point)) return sums;
  const Value totals =
      reduce(ScalarOp::Add, cast(weights, DType::I32), depth_axes(contraction, weights.rank()));
  return sums - along_results(contraction, totals) * zero_point;
}

// For each result, the sum of the (x - zero_point) that it is made from.
Value window_sums(const Op& contraction, Value x, Value zero_point, const Shape& weights) {
  const bool is_conv = std::holds_alternative<op::Conv>(contraction);
  Shape one_column = weights;
  (is_conv ? one_column[1] : one_column.back()) = 1;
  const Value sums =
      centred_sums(contraction, x, zero_point, x.builder->fill(int64_t{1}, DType::I8, one_column));
  if (!is_conv || weights[0] == 1) return sums;
  Shape grouped = sums.shape(), result = grouped;
  grouped.insert(grouped.begin() + 2, 1);
  const Value spread = reshape(sums, grouped);
  grouped[2] = weights[1];
  result[1] *= weights[1];
  return reshape(broadcast(spread, grouped), result);
}

}  // namespace

Value to_codes(Value steps, Value zero_point, int64_t least, int64_t most, Rounding rounding) {
  Builder& builder = *steps.builder;
  const DType dtype = least >= 0 && most <= 255      ? DType::U8
                      : least >= -128 && most <= 127 ? DType::I8
                                                     : DType::I32;
  if (rounding == Rounding::AfterShift && !is_zero(zero_point)) {
    steps = steps + cast(zero_point, DType::F32);
    zero_point = builder.fill(int64_t{0}, DType::I32);
  }
  const auto clamp = [](Value x, Operand low, Operand high) {
    x = where(gt(x, low), x, low);
    return where(lt(x, high), x, high);
  };
  if (least < -kMostRounded || most > kMostRounded) {
    const Value shifted =
        cast(apply(ScalarOp::Round, steps), DType::F64) + cast(zero_point, DType::F64);
    return cast(clamp(shifted, least, most), dtype);
  }
  const bool shifts = !is_zero(zero_point);
  const auto bound = [&](int64_t code) -> Operand {
    return shifts ? Operand(cast(code - zero_point, DType::F32)) : Operand(code);
  };
  Value bits = builder.add(op::Map{ScalarOp::Bitcast, DType::I32},
                           {clamp(steps, bound(least), bound(most)) + kRounder});
  if (shifts) bits = bits + zero_point;
  return dtype == DType::I32 ? bits - std::bit_cast<int32_t>(kRounder) : cast(bits, dtype);
}

Quantized quantize(Value x, Value scale, Value zero_point, int64_t least, int64_t most,
                   Rounding rounding) {
  return {to_codes(x * (1 / scale), zero_point, least, most, rounding), scale, zero_point};
}

Value centred(const Quantized& x, DType dtype) {
  return cast(is_zero(x.zero_point) ? x.codes : cast(x.codes, DType::I32) - x.zero_point, dtype);
}

Value dequantize(const Quantized& x) { return centred(x) * x.scale; }

std::optional<Quantized> as_dequantized(Value x) {
  if (x.dtype() != DType::F32 || !x.node().is_map(ScalarOp::Mul) ||
      !x.operand(0).node().is_map(ScalarOp::Cast)) {
    return std::nullopt;
  }
  const Value difference = x.operand(0).operand(0), scale = x.operand(1);
  if (is_code(difference.dtype()))
    return Quantized{difference, scale, x.builder->fill(int64_t{0}, DType::I32, x.shape())};
  if (difference.dtype() != DType::I32 || !difference.node().is_map(ScalarOp::Sub))
    return std::nullopt;
  const Value wide = difference.operand(0);
  if (!wide.node().is_map(ScalarOp::Cast) || !is_code(wide.operand(0).dtype())) return std::nullopt;
  return Quantized{wide.operand(0), scale, difference.operand(1)};
}

bool suits_integers(const Op& contraction, const Shape& weights) {
  const int64_t depth = depth_of(contraction, weights);
  const bool narrow = std::holds_alternative<op::Conv>(contraction) && weights[0] > 1 &&
                      weights[2] < kLeastGroupWidth;
  return depth <= kMostIntegerTerms && !(narrow && depth <= kMostFloatTerms);
}

Value integer_sums(const Op& contraction, const Quantized& x, const Quantized& weights) {
  decline_unless(is_code(x.codes.dtype()) && is_code(weights.codes.dtype()),
                 "products take codes of 8 bits");
  const Shape shape = weights.codes.shape();
  if (!suits_integers(contraction, shape)) {
    const DType exact = depth_of(contraction, shape) <= kMostFloatTerms ? DType::F32 : DType::F64;
    return cast(x.codes.builder->add(contraction, {centred(x, exact), centred(weights, exact)}),
                DType::F32);
  }
  const Quantized left = with_codes_of(DType::U8, {x.codes, x.scale, first_element(x.zero_point)});
  const Quantized right = with_codes_of(DType::I8, weights);
  Value sums = centred_sums(contraction, left.codes, left.zero_point, right.codes);
  if (!is_zero(right.zero_point)) {
    sums = sums - window_sums(contraction, left.codes, left.zero_point, shape) *
                      along_results(contraction, broadcast(right.zero_point, shape));
  }
  return cast(sums, DType::F32);
}

Value along_results(const Op& contraction, Value weights) {
  for (int64_t axis : depth_axes(contraction, weights.rank())) weights = slice(weights, axis, 0, 1);
  if (std::holds_alternative<op::MatMul>(contraction)) return weights;
  return along(weights, 1, weights.rank() - 1);
}

Value first_element(Value x) {
  for (int64_t axis = 0; axis < x.rank(); ++axis) x = slice(x, axis, 0, 1);
  return reshape(x, {});
}

}  // namespace glow
