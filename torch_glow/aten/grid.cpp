#include "torch_glow/aten/grid.h"

#include <algorithm>
#include <numeric>

#include "torch_glow/aten/promotion.h"
#include "torch_glow/ir/error.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

Ref pooled_argument(const Site& call) { return call.tensor_at(call.has("grad_output") ? 1 : 0); }

Grid adaptive(Ref x, int64_t spatial, const Shape& counts) {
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

}  // namespace

Ref operand_of(const Site& call, int64_t spatial) {
  const Ref x = pooled_argument(call);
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

Grid grid_of(const Site& call, Ref x) {
  const int64_t spatial = call.spatial_rank();
  if (call.has("kernel_size")) return sliding(call, x, spatial);
  if (call.has("output_size")) return adaptive(x, spatial, call.integers("output_size"));
  const Shape& result = call.tensor("grad_output").shape();
  return adaptive(x, spatial, without_axes(result, all_axes(x.rank() - spatial)));
}

Grid grid_for_average(const Site& call, Ref x) {
  const bool is_adaptive = !call.has("kernel_size");
  if (is_adaptive || x.dtype() != DType::I64) expect_float(x.dtype());
  Grid grid = grid_of(call, x);
  if (grid.size() < 3 || is_adaptive) return grid;
  decline_unless(!is_half(x.dtype()), "it is not defined for ", x.dtype());
  for (const Windows& w : grid)
    decline_unless(w.size <= w.extent, "the window is larger than the input");
  return grid;
}

DType position_type(const Grid& grid) {
  int64_t plane = 1;
  for (const Windows& w : grid) plane *= w.extent;
  return plane < INT32_MAX ? DType::I32 : DType::I64;
}

Value fold_windows(ScalarOp combine, Value all, const Grid& grid) {
  const int64_t rank = all.rank() - std::ssize(grid);
  return regroup(reduce(combine, all, axes_from(rank, all.rank())), rank, std::ssize(grid), {});
}

Ref pool_result(const Site& call, Value value, DType dtype) {
  const Ref x = pooled_argument(call);
  const std::string_view op = call.op();
  const bool keeps_format = x.rank() == call.spatial_rank() + 2 && op != "max_pool1d" &&
                            (call.spatial_rank() < 3 || op.starts_with("max"));
  return call.fresh(value, dtype,
                    keeps_format ? image_strides(x.geometry(), value.shape())
                                 : contiguous_strides(value.shape()));
}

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
      const Value sizes = minimum(w.end(builder.iota(w.count)), w.extent + margin) -
                          maximum(w.start(builder.iota(w.count)), -margin);
      const Value line = along(cast(sizes, dtype), axis, std::ssize(grid));
      varying = varying ? *varying * line : line;
    }
    ++axis;
  }
  return varying ? *varying * constant : builder.fill(constant, dtype);
}

}  // namespace glow::aten
