#include "torch_glow/aten/bags.h"

#include "torch_glow/aten/indices.h"
#include "torch_glow/aten/movement.h"
#include "torch_glow/aten/pointwise.h"

namespace glow::aten {
namespace {

// For each of `count` items, how many runs after the first start at or before it.
Value run_numbers(Value starts, int64_t count) {
  Builder& builder = *starts.builder;
  const int64_t later = starts.extent(0) - 1;
  const Value marks =
      scatter_along(builder.fill(0.0, DType::I64, {count + 1}), 0, slice(starts, 0, 1, later),
                    builder.fill(1.0, DType::I64, {later}), ScalarOp::Add);
  return builder.add(op::Scan{ScalarOp::Add, 0}, {slice(marks, 0, 0, count)});
}

Value fold_even(ScalarOp combine, Value rows, int64_t count) {
  return select(reduce(combine, regroup(rows, 0, 1, {count, rows.extent(0) / count}), {1}), 1, 0);
}

Value fold_into(ScalarOp combine, Value rows, Value bags, int64_t count) {
  const Value base =
      rows.builder->fill(neutral(combine, rows.dtype()), rows.dtype(), {count, rows.extent(1)});
  return scatter_along(base, 0, unsqueeze(bags, 1), rows, combine);
}

}  // namespace

Bags::Bags(Value offsets, bool closed, int64_t total)
    : offsets_(offsets), count_(offsets.extent(0) - closed), total_(total) {
  decline_unless(count_ > 0 && total > 0, "there are no bags or no indices");
  even_ = total % count_ == 0;
  for (int64_t i = 0; even_ && i < offsets.extent(0); ++i) {
    even_ = known_element(offsets, i) == Scalar(i * (total / count_));
  }
  if (even_) return;
  const Value bounds = closed ? offsets : pad(offsets, {0}, {1}, total);
  require(le(slice(bounds, 0, 0, count_), slice(bounds, 0, 1, count_)) &
              eq(slice(bounds, 0, 0, 1), 0) & eq(slice(bounds, 0, count_, 1), total),
          "the offsets do not rise from 0 to the number of indices");
}

Value Bags::fold(ScalarOp combine, Value rows) const {
  if (even_) return fold_even(combine, rows, count_);
  return fold_into(combine, rows, run_numbers(slice(offsets_, 0, 0, count_), total_), count_);
}

// A piece is what one bag has of an aligned block of rows. Going from piece to piece, either the
// block or the bag is the next one, so a piece's number is the sum of theirs.
Value Bags::sum_in_pieces(const Rows& rows) const {
  Builder& builder = *offsets_.builder;
  const int64_t pieces = total_ / kPiece + count_;
  const Value starts = slice(offsets_, 0, 0, count_);
  const Value ends = pad(slice(starts, 0, 1, count_ - 1), {0}, {1}, total_);
  const Value bags = run_numbers(starts / kPiece + builder.iota(count_), pieces);
  const Value positions =
      unsqueeze((builder.iota(pieces) - bags) * kPiece, 1) + builder.iota(kPiece);
  const Value counted = ge(positions, unsqueeze(take(starts, 0, bags), 1)) &
                        lt(positions, unsqueeze(take(ends, 0, bags), 1));
  const Shape flat{pieces * kPiece};
  const Value sums =
      fold_even(ScalarOp::Add, rows(reshape(positions, flat), reshape(counted, flat)), pieces);
  return fold_into(ScalarOp::Add, sums, bags, count_);
}

}  // namespace glow::aten
