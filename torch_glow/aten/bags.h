#pragma once

#include "torch_glow/ir/builder.h"

namespace glow::aten {

// Consecutive runs of `total` rows. If `closed`, the offsets also give the end of the last.
class Bags {
 public:
  Bags(Value offsets, bool closed, int64_t total);

  Value starts() const { return slice(offsets_, 0, 0, count_); }
  // Whether they are known to be of one size.
  bool are_even() const { return even_; }
  Value sizes() const;
  // [total, width] -> [bags, width].
  Value fold(ScalarOp combine, Value rows) const;

 private:
  Value offsets_;
  int64_t count_, total_;
  bool even_ = false;
};

}  // namespace glow::aten
