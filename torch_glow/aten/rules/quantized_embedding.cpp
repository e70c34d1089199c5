// Look-ups in row-wise quantized tables. A row is its codes, then its scale and its bias: F32 after
// codes of 8 bits, and F16 after codes of 4, of which the first is the low half of a byte.
#include "torch_glow/aten/bags.h"
#include "torch_glow/aten/indices.h"
#include "torch_glow/aten/movement.h"
#include "torch_glow/aten/pointwise.h"

namespace glow::aten {
namespace {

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

class Table {
 public:
  explicit Table(const Site& call)
      : environment_(call.environment()), is_narrow_(call.op().find("4bit") != Site::Name::npos) {
    const bool is_packed = !call.is_tensor("weight");
    const Ref table = is_packed ? call.record("weight").tensor("weight") : call.tensor("weight");
    decline_unless(!is_packed || call.record("weight").integer("bits") == (is_narrow_ ? 4 : 8),
                   "the table was packed for another operator");
    decline_unless(table.dtype() == U8 && table.rank() == 2 && table.extent(0) > 0 &&
                       table.extent(1) > 2 * number_bytes(),
                   "expected a table of bytes");
    bytes_ = table.value();
  }

  int64_t height() const { return bytes_.extent(0); }

  // [count] -> [count, width], times any `weights`, and 0 where not `counted`. Rows of 4 bits have
  // their even columns first.
  Value rows(Value places, std::optional<Value> weights = {},
             std::optional<Value> counted = {}) const {
    Value scale = number(places, code_bytes()),
          bias = number(places, code_bytes() + number_bytes());
    if (weights) {
      scale = scale * *weights;
      bias = bias * *weights;
    }
    if (counted) {
      scale = where(*counted, scale, 0);
      bias = where(*counted, bias, 0);
    }
    Value codes = cast(columns(places, 0, code_bytes()), I32);
    if (is_narrow_) {
      const Value shifts = unsqueeze(cast(places.builder->iota(2) * 4, I32), 1);
      const Value halves = masked(apply(ScalarOp::Shr, {unsqueeze(codes, 1), shifts}), 15);
      codes = regroup(halves, 1, 2, {2 * code_bytes()});
    }
    return mul_add(cast(codes, F32), scale, bias);
  }

  // Puts the columns of `rows`, or of their sums, in order.
  Value ordered(Value x) const {
    return is_narrow_ ? reshape(transpose(regroup(x, 1, 1, {2, code_bytes()}), 1, 2), x.shape())
                      : x;
  }

 private:
  int64_t number_bytes() const { return is_narrow_ ? 2 : 4; }
  int64_t code_bytes() const { return bytes_.extent(1) - 2 * number_bytes(); }

  Value columns(Value places, int64_t first, int64_t count) const {
    return take(slice(bytes_, 1, first, count), 0, places);
  }

  // The little-endian float that starts at a column, [count, 1].
  Value number(Value places, int64_t first) const {
    const auto byte = [&](int64_t i) { return cast(columns(places, first + i, 1), I32); };
    Value bits = byte(0);
    for (int64_t i = 1; i < number_bytes(); ++i) bits = bits | shifted_left(byte(i), 8 * i);
    if (is_narrow_) return half_from_bits(bits);
    const Value exact = as_float(bits);
    if (!environment_.fused_to_fp16) return exact;
    const Value bounded =
        environment_.clip_fp16 ? clamp(exact, -greatest(F16), greatest(F16)) : exact;
    return cast(cast(bounded, F16), F32);
  }

  const Environment& environment_;
  bool is_narrow_;
  Value bytes_;
};

Value places_in(const Site& call, const Table& table) {
  const Ref indices = call.tensor("indices");
  decline_unless(!call.flag("pruned_weights"), "the table is pruned");
  decline_unless(!indices.empty() && is_contiguous(indices.geometry()),
                 "the indices are empty, or are not contiguous");
  return reshape(checked_index(indices, table.height()), {numel(indices.shape())});
}

Returns embedding(const Site& call) {
  const Table table(call);
  const Ref indices = call.tensor("indices");
  decline_unless(indices.rank() == 1 || indices.rank() == 2, "expected indices of rank 1 or 2");
  const Value rows = table.ordered(table.rows(places_in(call, table)));
  return call.fresh(regroup(rows, 0, 1, indices.shape()), F32);
}

Bags bags_of(const Site& call) {
  const Ref indices = call.tensor("indices");
  const bool closed = call.flag("include_last_offset");
  if (indices.rank() == 2 && !call.has("offsets") && !closed)
    return {indices.extent(0), indices.extent(1)};
  const Ref offsets = call.tensor("offsets");
  decline_unless(indices.rank() == 1 && offsets.rank() == 1 && is_contiguous(offsets.geometry()) &&
                     (offsets.dtype() == I32 || offsets.dtype() == I64),
                 "expected vectors of indices and offsets");
  return {offsets.to(I64), closed, indices.extent(0)};
}

// Eager sums, whatever the mode.
Returns embedding_bag(const Site& call) {
  const Table table(call);
  const Value places = places_in(call, table);
  std::optional<Value> weights;
  if (const std::optional<Ref> given = call.optional_tensor("per_sample_weights")) {
    decline_unless(given->dtype() == F32 && given->shape() == call.tensor("indices").shape() &&
                       is_contiguous(given->geometry()),
                   "expected one float32 weight for each index");
    weights = reshape(given->value(), {places.extent(0), 1});
  }
  const Bags bags = bags_of(call);
  const auto rows_at = [&](Value positions, Value counted) {
    return table.rows(take(places, 0, positions),
                      weights ? std::optional(take(*weights, 0, positions)) : std::nullopt,
                      unsqueeze(counted, 1));
  };
  const Value sums = bags.are_long() ? bags.sum_in_pieces(rows_at)
                                     : bags.fold(ScalarOp::Add, table.rows(places, weights));
  return call.fresh(table.ordered(sums), F32);
}

}  // namespace

void add_quantized_embedding_rules(Rules& rules) {
  rules.add("quantized::embedding_byte quantized::embedding_4bit", "default", embedding);
  rules.add(
      "quantized::embedding_bag_byte quantized::embedding_bag_byte_rowwise_offsets "
      "quantized::embedding_bag_4bit quantized::embedding_bag_4bit_rowwise_offsets",
      "default", embedding_bag);
}

}  // namespace glow::aten
