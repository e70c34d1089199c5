// The gradients of the pools. Each element of the input gathers from the windows that hold it.
#include <algorithm>

#include "torch_glow/aten/grid.h"
#include "torch_glow/aten/pointwise.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

// Where more windows than this overlap, scattering the maxima's gradients does less work.
constexpr int64_t kMostGathered = 32;

// The most windows that reach over one element.
int64_t overlap(const Windows& w) {
  return std::min(w.count,
                  w.uneven() ? ceil_div(w.count, w.extent) + 1 : ceil_div(w.span(), w.stride));
}

// For each element of the input, the last window that starts at or before it and those just before
// that, on new last axes.
class Candidates {
 public:
  Candidates(Builder& builder, const Shape& input, const Grid& grid)
      : shape_(input), first_(std::ssize(input) - std::ssize(grid)) {
    for (const Windows& w : grid) shape_.push_back(overlap(w));
    const int64_t rank = std::ssize(shape_), spatial = std::ssize(grid);
    for (int64_t axis = first_; const Windows& w : grid) {
      const Value place = along(builder.iota(w.extent), axis, rank);
      const Value last = w.uneven() ? ((place + 1) * w.count - 1) / w.extent
                                    : minimum((place + w.padding) / w.stride, w.count - 1);
      const Value number = last - along(builder.iota(overlap(w)), axis + spatial, rank);
      places_.push_back(place);
      numbers_.push_back(number);
      ++axis;
    }
  }

  // From a tensor with an element for each window. Those of windows that do not exist are any.
  Value of(Value pooled) const {
    Shape spread = pooled.shape();
    spread.insert(spread.end(), shape_.begin() + pooled.rank(), shape_.end());
    std::vector<Value> operands{
        broadcast(regroup(pooled, pooled.rank(), 0, Shape(numbers_.size(), 1)), spread)};
    Axes axes = all_axes(std::ssize(shape_));
    for (int64_t axis = first_; Value number : numbers_) {
      axes[axis++] = op::kIndexed;
      operands.push_back(broadcast(number, shape_));
    }
    return pooled.builder->add(op::Gather{axes}, operands);
  }

  Value place(size_t i) const { return places_[i]; }
  Value number(size_t i) const { return numbers_[i]; }

 private:
  Shape shape_;
  int64_t first_;
  std::vector<Value> places_, numbers_;
};

Value gradient_of_result(const Site& call, Ref x, const Grid& grid) {
  const Ref gradient = call.tensor("grad_output");
  expect_same_dtype({gradient, x});
  Shape shape = x.shape();
  std::ranges::transform(grid, shape.end() - std::ssize(grid), &Windows::count);
  decline_unless(gradient.shape() == shape, "the gradient is not of the result's shape");
  return gradient.computed();
}

Value scattered(Value gradient, Value indices, const Shape& input, int64_t spatial) {
  const int64_t planes = numel(Shape(input.begin(), input.end() - spatial));
  const int64_t plane = numel(Shape(input.end() - spatial, input.end()));
  const Shape pooled{planes, numel(gradient.shape()) / std::max<int64_t>(planes, 1)};
  Builder& builder = *gradient.builder;
  return reshape(builder.add(op::Scatter{{0, op::kIndexed}, ScalarOp::Add},
                             {builder.fill(0.0, gradient.dtype(), {planes, plane}),
                              reshape(gradient, pooled), reshape(indices, pooled)}),
                 input);
}

// As in eager's CUDA kernels, an index is taken to lie within its own window.
Returns max_pool_backward(const Site& call) {
  const Ref x = operand_of(call, call.spatial_rank()), indices = call.tensor("indices");
  expect_float(x.dtype());
  const Grid grid = grid_of(call, x);
  const Value gradient = gradient_of_result(call, x, grid);
  decline_unless(indices.dtype() == DType::I64 && indices.shape() == gradient.shape(),
                 "expected an index for each result");
  if (grid.size() == 3) {
    // Eager reads an adaptive pool's indices as if they were contiguous, and lays out the gradient
    // of a single volume in ways of its own.
    const bool is_plain = x.rank() == 5 || (is_contiguous(x.geometry()) &&
                                            is_contiguous(call.tensor("grad_output").geometry()));
    decline_unless(call.has("kernel_size") ? is_plain : is_contiguous(indices.geometry()),
                   "a volume or its indices are not contiguous");
  }
  int64_t gathered = 1;
  for (const Windows& w : grid) gathered *= overlap(w);
  if (gathered > kMostGathered) {
    return pool_result(call, scattered(gradient, indices.value(), x.shape(), std::ssize(grid)),
                       x.dtype());
  }

  const Candidates windows(call.builder(), x.shape(), grid);
  Value position = windows.place(0), exists = ge(windows.number(0), 0);
  for (size_t i = 1; i < grid.size(); ++i) {
    position = position * grid[i].extent + windows.place(i);
    exists = exists & ge(windows.number(i), 0);
  }
  const DType narrow = position_type(grid);
  const Value chosen =
      eq(cast(windows.of(indices.value()), narrow), where(exists, cast(position, narrow), -1));
  return pool_result(
      call, fold_windows(ScalarOp::Add, where(chosen, windows.of(gradient), 0), grid), x.dtype());
}

Returns average_pool_backward(const Site& call) {
  const Ref x = operand_of(call, call.spatial_rank());
  const Grid grid = grid_for_average(call, x);
  const Value gradient = gradient_of_result(call, x, grid);
  const Value shares = gradient / window_sizes(call, grid, gradient.dtype());
  const Candidates windows(call.builder(), x.shape(), grid);
  Value terms = windows.of(shares);
  for (size_t i = 0; i < grid.size(); ++i) {
    const Value number = windows.number(i);
    terms = where(ge(number, 0) & lt(windows.place(i), grid[i].end(number)), terms, 0);
  }
  return pool_result(call, fold_windows(ScalarOp::Add, terms, grid), x.dtype());
}

}  // namespace

void add_pooling_gradient_rules(Rules& rules) {
  for (int spatial = 2; spatial <= 3; ++spatial) {
    rules.add(text("max_pool", spatial, "d_with_indices_backward adaptive_max_pool", spatial,
                   "d_backward"),
              "default", max_pool_backward);
    rules.add(text("avg_pool", spatial, "d_backward _adaptive_avg_pool", spatial, "d_backward"),
              "default", average_pool_backward);
  }
}

}  // namespace glow::aten
