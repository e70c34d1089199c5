#pragma once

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

 private:
  Value offsets_;
  int64_t count_, total_;
  bool even_ = false;
};

}  // namespace glow::aten
