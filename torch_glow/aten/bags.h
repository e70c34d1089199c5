#pragma once

#include <functional>

#include "torch_glow/ir/builder.h"

namespace glow::aten {

// Consecutive runs of `total` rows. If `closed`, the offsets also give the end of the last.
class Bags {
 public:
  Bags(Value offsets, bool closed, int64_t total);
  // `count` bags of `size` rows each.
  Bags(int64_t count, int64_t size) : count_(count), total_(count * size), even_(true) {}

  // [total, width] -> [bags, width].
  Value fold(ScalarOp combine, Value rows) const;

  // Gives the rows at the I64 `positions`, but zeros where the Bool `counted` is false.
  using Rows = std::function<Value(Value positions, Value counted)>;
  // The bags' sums of rows that are never stored, for bags that `are_long`.
  Value sum_in_pieces(const Rows& rows) const;
  // Whether the bags differ in size and are long enough for that to be faster than `fold`.
  bool are_long() const { return !even_ && total_ >= kPiece * count_; }

 private:
  static constexpr int64_t kPiece = 8;

  Value offsets_;
  int64_t count_, total_;
  bool even_ = false;
};

}  // namespace glow::aten
