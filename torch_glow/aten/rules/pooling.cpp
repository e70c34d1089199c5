// Sliding windows: the pools, and im2col.
#include <algorithm>

#include "torch_glow/aten/grid.h"
#include "torch_glow/aten/pointwise.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

using enum ScalarOp;

// A new last axis runs through each window. `x` is already padded.
Value windows_along(Value x, int64_t axis, const Windows& w, Scalar border) {
  if (!w.uneven()) return windows(x, axis, w.count, w.stride, w.size, w.dilation);
  const Value numbers = x.builder->iota(w.count);
  const Value places = unsqueeze(w.start(numbers), 1) + x.builder->iota(w.size);
  const Value inside = lt(places, unsqueeze(w.end(numbers), 1));
  const Value mask = regroup(inside, 2, 0, Shape(x.rank() - axis - 1, 1));
  return move_axis(where(mask, take(x, axis, places), border), axis + 1, x.rank());
}

// [..., extents...] -> [..., counts..., sizes...], with `border` wherever there is no element.
Value gather_windows(Value x, const Grid& grid, Scalar border) {
  const int64_t first = x.rank() - std::ssize(grid);
  Shape before(first), after(first);
  for (const Windows& w : grid) {
    before.push_back(w.padding);
    after.push_back(w.uneven() ? 0 : std::max<int64_t>(w.overhang(), 0));
  }
  x = pad(x, before, after, border);
  for (int64_t axis = first; const Windows& w : grid) x = windows_along(x, axis++, w, border);
  return x;
}

Value pooled(ScalarOp combine, Value x, const Grid& grid) {
  const auto whole = [](const Windows& w) {
    return w.count == 1 && w.size == w.extent && w.padding == 0 && w.dilation == 1;
  };
  if (std::ranges::all_of(grid, whole)) {
    return reduce(combine, x, axes_from(x.rank() - std::ssize(grid), x.rank()));
  }
  const Scalar border = neutral(combine, x.dtype());
  if (std::ranges::any_of(grid, &Windows::uneven)) {
    // One axis at a time, so that whole rows are gathered while the tensor is still large.
    for (int64_t axis = x.rank() - std::ssize(grid); const Windows& w : grid) {
      x = select(reduce(combine, windows_along(x, axis++, w, border), {x.rank()}), x.rank(), 0);
    }
    return x;
  }
  return fold_windows(combine, gather_windows(x, grid, border), grid);
}

// Each window's first maximum, or its last NaN, as a position in the flattened spatial axes.
Value positions_of_maxima(Value x, Value best, const Grid& grid) {
  Shape plane;
  for (const Windows& w : grid) {
    decline_unless(w.dilation <= w.extent || w.padding == 0, "a window may hold only padding");
    plane.push_back(w.extent);
  }
  const int64_t count = numel(plane);
  const Value places = cast(gather_windows(reshape(x.builder->iota(count), plane), grid, count),
                            position_type(grid));
  const Value all = gather_windows(x, grid, neutral(Max, x.dtype()));
  // Not through a Reshape, which would merge with the maxima's own and keep them out of this
  // kernel.
  op::Reindex repeat = identity_reindex(best.shape());
  repeat.shape = all.shape();
  const Value spread = x.builder->add(repeat, {best});
  // A NaN's position is complemented, so that the last one is least.
  const Value ranks = where(is_nan(all), ~places, where(eq(all, spread), places, count));
  const Value least = fold_windows(Min, ranks, grid);
  return where(lt(least, 0), ~least, least);
}

Returns max_pool(const Site& call) {
  const Ref x = operand_of(call, call.spatial_rank());
  const bool is_adaptive = call.has("output_size");
  const bool is_plain = !x.quantization();
  decline_unless(is_float(x.dtype()) || !is_plain ||
                     (is_integer(x.dtype()) && !is_adaptive && call.op() != "max_pool1d"),
                 "it is not defined for ", x.dtype());
  if (suggested_format(x.geometry()) != MemoryFormat::Contiguous && !is_adaptive && is_plain) {
    // Eager's channels-last kernels hold positions in signed integers as wide as the elements.
    const int64_t plane = numel(without_axes(x.shape(), {0, 1}));
    decline_unless(x.rank() == call.spatial_rank() + 2 &&
                       (is_float(x.dtype()) || plane >> (8 * size_of(x.dtype()) - 1) == 0),
                   "PyTorch does not pool this tensor channels-last");
  }
  const Grid grid = grid_of(call, x);
  const Value best = pooled(Max, x.computed(), grid);
  const Ref values = pool_result(call, best, x.dtype());
  if (!is_adaptive && !call.op().ends_with("indices")) return values;
  return {values, pool_result(call, positions_of_maxima(x.computed(), best, grid), DType::I64)};
}

Returns average_pool(const Site& call) {
  const Ref x = operand_of(call, call.spatial_rank());
  const Grid grid = grid_for_average(call, x);
  const Value sums = pooled(Add, x.computed(), grid);
  return pool_result(call, sums / window_sizes(call, grid, sums.dtype()), x.dtype());
}

Returns im2col(const Site& call) {
  const Ref x = operand_of(call, 2);
  decline_unless(!is_integer(x.dtype()), "it is not defined for ", x.dtype());
  for (const char* name : {"kernel_size", "dilation", "padding", "stride"}) {
    decline_unless(call.integers(name).size() == 2, "expected 2 values for ", name);
  }
  const Grid grid = sliding(call, x, 2);
  const int64_t channels = x.rank() - 3;
  Value columns = gather_windows(x.value(), grid, 0.0);
  for (int i = 0; i < 2; ++i) columns = move_axis(columns, columns.rank() - 1, channels + 1);
  const Shape merged{x.extent(channels) * grid[0].size * grid[1].size,
                     grid[0].count * grid[1].count};
  return call.fresh(regroup(columns, channels, 5, merged), x.dtype());
}

}  // namespace

void add_pooling_rules(Rules& rules) {
  for (int spatial = 1; spatial <= 3; ++spatial) {
    rules.add(text("max_pool", spatial, "d max_pool", spatial, "d_with_indices adaptive_max_pool",
                   spatial, "d"),
              "default", max_pool);
    rules.add(text("avg_pool", spatial, "d adaptive_avg_pool", spatial, "d _adaptive_avg_pool",
                   spatial, "d"),
              "default", average_pool);
  }
  rules.add("im2col", "default", im2col);
}

}  // namespace glow::aten
