// The windows of a pool, which its rule and that of its gradient share.
#pragma once

#include "torch_glow/aten/site.h"

namespace glow::aten {

// The windows along one axis. Adaptive ones that are uneven have no stride, and `size` is the most.
struct Windows {
  int64_t extent = 0, count = 0, size = 0, stride = 0, dilation = 1, padding = 0;

  bool uneven() const { return stride == 0; }
  int64_t span() const { return dilation * (size - 1) + 1; }
  int64_t overhang() const { return (count - 1) * stride + span() - padding - extent; }

  // Of the windows with these numbers, in the input without its padding.
  Value start(Value number) const {
    return uneven() ? number * extent / count : number * stride - padding;
  }
  Value end(Value number) const {
    return uneven() ? ((number + 1) * extent + (count - 1)) / count : start(number) + size;
  }
};

using Grid = std::vector<Windows>;

// The tensor that is pooled.
Ref operand_of(const Site& call, int64_t spatial);
// From the call's kernel size, stride, padding and dilation.
Grid sliding(const Site& call, Ref x, int64_t spatial);
// Sliding or adaptive.
Grid grid_of(const Site& call, Ref x);
// Also declines the dtypes and the windows that eager does not average.
Grid grid_for_average(const Site& call, Ref x);
// I32, if that numbers the elements of a plane with a value to spare.
DType position_type(const Grid& grid);
// Folds and drops the last axes, one for each of the grid's.
Value fold_windows(ScalarOp combine, Value all, const Grid& grid);
// With the strides that eager gives it.
Ref pool_result(const Site& call, Value value, DType dtype);
// How many elements each window's sum is divided by.
Value window_sizes(const Site& call, const Grid& grid, DType dtype);

}  // namespace glow::aten
