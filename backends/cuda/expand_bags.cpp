#include "backends/cuda/expand_bags.h"

#include "torch_glow/aten/bags.h"
#include "torch_glow/aten/pointwise.h"
#include "torch_glow/ir/movement.h"

namespace glow::cuda {
namespace {

using namespace aten;
using enum DType;

Value shifted_left(Value x, int64_t bits) { return apply(ScalarOp::Shl, {x, bits}); }
Value masked(Value x, int64_t mask) { return apply(ScalarOp::And, {x, mask}); }
Value as_float(Value bits) { return bits.builder->add(op::Map{ScalarOp::Bitcast, F32}, {bits}); }

// The F16 in the low bits of an I32, which the IR cannot reinterpret.
Value half_from_bits(Value bits) {
  constexpr int64_t kSign = 0x8000, kExponent = 0x7c00, kRebias = (127 - 15) << 23;
  const Value rest = masked(bits, kSign - 1), exponent = masked(bits, kExponent);
  const Value normal = shifted_left(rest, 13) + kRebias;
  const Value size = where(eq(exponent, 0), cast(rest, F32) * 0x1p-24,
                           as_float(where(eq(exponent, kExponent), normal + kRebias, normal)));
  return where(eq(rest, bits), size, -size);
}

// [count] -> [count, width].
Value table_rows(const op::BagSum& format, Value table, Value places) {
  if (is_float(table.dtype())) return cast(take(table, 0, places), format.dtype);
  const auto columns = [&](int64_t first, int64_t count) {
    return cast(take(slice(table, 1, first, count), 0, places), I32);
  };
  // The little-endian float that starts at a column.
  const auto number = [&](int64_t first) {
    Value bits = columns(first, 1);
    for (int64_t i = 1; i < format.number_bytes(); ++i)
      bits = bits | shifted_left(columns(first + i, 1), 8 * i);
    if (format.narrow) return half_from_bits(bits);
    const Value exact = as_float(bits);
    if (!format.rounds) return exact;
    return cast(cast(format.clips ? clamp(exact, -greatest(F16), greatest(F16)) : exact, F16), F32);
  };
  const int64_t bytes = format.code_bytes(table.extent(1));
  Value codes = columns(0, bytes);
  if (format.narrow) {
    const Value shifts = cast(table.builder->iota(2) * 4, I32);
    codes =
        regroup(masked(apply(ScalarOp::Shr, {unsqueeze(codes, 2), shifts}), 15), 1, 2, {2 * bytes});
  }
  return mul_add(cast(codes, F32), number(bytes), number(bytes + format.number_bytes()));
}

}  // namespace

Value expand_bags(const op::BagSum& sum, const std::vector<Value>& operands) {
  Value rows = table_rows(sum, operands[0], operands[1]);
  if (operands.size() > 3) rows = rows * unsqueeze(operands[3], 1);
  return Bags(operands[2], false, rows.extent(0)).fold(ScalarOp::Add, rows);
}

}  // namespace glow::cuda
