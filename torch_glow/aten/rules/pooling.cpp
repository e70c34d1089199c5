// Sliding windows: the pools, and im2col.
#include <algorithm>
#include <numeric>

#include "torch_glow/aten/movement.h"
#include "torch_glow/aten/pointwise.h"

namespace glow::aten {
namespace {

using enum ScalarOp;

// The windows along one axis. Adaptive ones that are uneven have no stride, and `size` is the most.
struct Windows {
  int64_t extent = 0, count = 0, size = 0, stride = 0, dilation = 1, padding = 0;

  bool uneven() const { return stride == 0; }
  int64_t span() const { return dilation * (size - 1) + 1; }
  int64_t overhang() const { return (count - 1) * stride + span() - padding - extent; }

  Value starts(Builder& builder) const {
    const Value index = builder.iota(count);
    return uneven() ? index * extent / count : index * stride - padding;
  }

  Value ends(Builder& builder) const {
    return uneven() ? ((builder.iota(count) + 1) * extent + (count - 1)) / count
                    : starts(builder) + size;
  }
};

using Grid = std::vector<Windows>;

Ref operand_of(const Site& call, int64_t spatial) {
  const Ref x = call.self();
  const int64_t leading = x.rank() - spatial;
  decline_unless(leading == 1 || leading == 2, "expected ", spatial, " spatial axes, but got ",
                 Listed{x.shape()});
  decline_unless(numel(without_axes(x.shape(), all_axes(leading - 1))) > 0, "an axis is empty");
  return x;
}

Grid sliding(const Site& call, Ref x, int64_t spatial) {
  const Shape sizes = call.per_axis("kernel_size", spatial);
  const Shape strides = call.integers("stride").empty() ? sizes : call.per_axis("stride", spatial);
  const Shape dilations = call.per_axis("dilation", spatial, 1);
  const Shape paddings = call.per_axis("padding", spatial);
  const bool ceil = call.flag("ceil_mode");
  Grid grid;
  for (int64_t i = 0; i < spatial; ++i) {
    Windows w{x.extent(i - spatial), 0, sizes[i], strides[i], dilations[i], paddings[i]};
    decline_unless(std::min({w.size, w.stride, w.dilation, w.padding + 1}) > 0 &&
                       std::max({w.size, w.stride, w.dilation, w.padding}) < INT32_MAX &&
                       (w.padding <= w.size / 2 || call.op() == "im2col"),
                   "the window's size, stride, dilation or padding is out of range");
    const int64_t room = w.extent + 2 * w.padding - w.span() + (ceil ? w.stride - 1 : 0);
    decline_unless(room >= 0, "the window is larger than the padded input");
    w.count = room / w.stride + 1;
    if (ceil && (w.count - 1) * w.stride >= w.extent + w.padding) --w.count;
    grid.push_back(w);
  }
  return grid;
}

Grid adaptive(const Site& call, Ref x, int64_t spatial) {
  const Shape counts = call.integers("output_size");
  decline_unless(std::ssize(counts) == spatial, "expected ", spatial, " output sizes");
  Grid grid;
  for (int64_t i = 0; i < spatial; ++i) {
    const int64_t extent = x.extent(i - spatial), count = counts[i];
    decline_unless(count > 0 && count < INT32_MAX, "an output size is out of range");
    const int64_t size = ceil_div(extent + count - std::gcd(extent, count), count);
    grid.push_back({extent, count, size, extent % count == 0 ? size : 0});
  }
  return grid;
}

Grid grid_of(const Site& call, Ref x) {
  return (call.has("output_size") ? adaptive : sliding)(call, x, call.spatial_rank());
}

// A new last axis runs through each window. `x` is already padded.
Value windows_along(Value x, int64_t axis, const Windows& w, Scalar border) {
  if (!w.uneven()) return windows(x, axis, w.count, w.stride, w.size, w.dilation);
  const Value places = unsqueeze(w.starts(*x.builder), 1) + x.builder->iota(w.size);
  const Value inside = lt(places, unsqueeze(w.ends(*x.builder), 1));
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

Value fold_windows(ScalarOp combine, Value all, const Grid& grid) {
  const int64_t rank = all.rank() - std::ssize(grid);
  return regroup(reduce(combine, all, axes_from(rank, all.rank())), rank, std::ssize(grid), {});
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

Ref pool_result(const Site& call, Value value, DType dtype) {
  const Ref x = call.self();
  const std::string_view op = call.op();
  const bool keeps_format = x.rank() == call.spatial_rank() + 2 && op != "max_pool1d" &&
                            (call.spatial_rank() < 3 || op.starts_with("max"));
  return call.fresh(value, dtype,
                    keeps_format ? image_strides(x.geometry(), value.shape())
                                 : contiguous_strides(value.shape()));
}

// Each window's first maximum, or its last NaN, as a position in the flattened spatial axes.
Value positions_of_maxima(Value x, Value best, const Grid& grid) {
  Shape plane;
  for (const Windows& w : grid) {
    decline_unless(w.dilation <= w.extent || w.padding == 0, "a window may hold only padding");
    plane.push_back(w.extent);
  }
  const int64_t count = numel(plane);
  const Value places = gather_windows(reshape(x.builder->iota(count), plane), grid, count);
  const Value all = gather_windows(x, grid, neutral(Max, x.dtype()));
  const Value spread = regroup(best, best.rank(), 0, Shape(grid.size(), 1));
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

// How many elements each window's sum is divided by.
Value window_sizes(const Site& call, const Grid& grid, DType dtype) {
  Builder& builder = call.builder();
  if (call.has("divisor_override")) {
    decline_unless(call.integer("divisor_override") != 0, "the divisor is 0");
    return builder.fill(call.integer("divisor_override"), dtype);
  }
  int64_t constant = 1;
  std::optional<Value> varying;
  for (int64_t axis = 0; const Windows& w : grid) {
    const int64_t margin = call.flag("count_include_pad") ? w.padding : 0;
    if (!w.uneven() && w.padding == margin && w.overhang() <= margin) {
      constant *= w.size;
    } else {
      const Value sizes =
          minimum(w.ends(builder), w.extent + margin) - maximum(w.starts(builder), -margin);
      const Value line = along(cast(sizes, dtype), axis, std::ssize(grid));
      varying = varying ? *varying * line : line;
    }
    ++axis;
  }
  return varying ? *varying * constant : builder.fill(constant, dtype);
}

Returns average_pool(const Site& call) {
  const Ref x = operand_of(call, call.spatial_rank());
  const bool is_adaptive = call.has("output_size");
  if (is_adaptive || x.dtype() != DType::I64) expect_float(x.dtype());
  decline_unless(!is_half(x.dtype()) || call.op() != "avg_pool3d", "it is not defined for ",
                 x.dtype());
  const Grid grid = grid_of(call, x);
  for (const Windows& w : grid) {
    decline_unless(grid.size() < 3 || is_adaptive || w.size <= w.extent,
                   "the window is larger than the input");
  }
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
