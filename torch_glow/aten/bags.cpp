#include "torch_glow/aten/bags.h"

#include "torch_glow/aten/indices.h"
#include "torch_glow/aten/pointwise.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {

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

Value Bags::sizes() const {
  return slice(pad(starts(), {0}, {1}, total_), 0, 1, count_) - starts();
}

Value Bags::fold(ScalarOp combine, Value rows) const {
  if (even_)
    return select(reduce(combine, regroup(rows, 0, 1, {count_, total_ / count_}), {1}), 1, 0);
  // A row's bag is the number of later bags than the first that start at or before it.
  Builder& builder = *rows.builder;
  const Value starts = scatter_along(builder.fill(0.0, DType::I64, {total_ + 1}), 0,
                                     slice(offsets_, 0, 1, count_ - 1),
                                     builder.fill(1.0, DType::I64, {count_ - 1}), ScalarOp::Add);
  const Value bags = builder.add(op::Scan{ScalarOp::Add, 0}, {slice(starts, 0, 0, total_)});
  const Value base =
      builder.fill(neutral(combine, rows.dtype()), rows.dtype(), {count_, rows.extent(1)});
  return scatter_along(base, 0, unsqueeze(bags, 1), rows, combine);
}

}  // namespace glow::aten
