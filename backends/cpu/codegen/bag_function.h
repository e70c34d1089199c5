// Adds up rows of a table in registers.
#pragma once

#include "backends/cpu/jit.h"
#include "torch_glow/ir/graph.h"

namespace glow::cpu {

struct BagSpec {
  op::BagSum sum;
  DType table = DType::U8;
  int64_t row_length = 0;
  bool weighted = false;
};

// The operands of a BagSum, of which the bags from `begin` to `end` are made.
struct BagArguments {
  const void *table, *places, *starts, *weights;
  void* result;
  int64_t rows, row_stride, place_count, bag_count, begin, end;
  bool* strayed;  // Set by a place that is out of range.
};

Function<BagArguments> bag_function(Jit& jit, const BagSpec& spec);

}  // namespace glow::cpu
