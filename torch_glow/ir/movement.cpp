#include "torch_glow/ir/movement.h"

#include <algorithm>

#include "torch_glow/ir/error.h"

namespace glow {

Shape without_axes(const Shape& shape, const Axes& axes) {
  Shape kept;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (std::ranges::count(axes, axis) == 0) kept.push_back(shape[axis]);
  }
  return kept;
}

Axes axes_from(int64_t first, int64_t rank) {
  return without_axes(all_axes(rank), all_axes(first));
}

Axes inverse(const Axes& order) {
  Axes result(order.size());
  for (int64_t i = 0; i < std::ssize(order); ++i) result[order[i]] = i;
  return result;
}

Value with_rank(Value x, int64_t rank) {
  decline_unless(x.rank() <= rank, x.node().type, " has more than ", rank, " axes");
  return regroup(x, 0, 0, Shape(rank - x.rank(), 1));
}

Value unsqueeze(Value x, int64_t axis) { return regroup(x, axis, 0, {1}); }

Value at_least_1d(Value x) { return x.rank() == 0 ? reshape(x, {1}) : x; }

Value select(Value x, int64_t axis, int64_t index) {
  return regroup(slice(x, axis, index, 1), axis, 1, {});
}

Value flip(Value x, int64_t axis) {
  return x.extent(axis) < 2 ? x : slice(x, axis, x.extent(axis) - 1, x.extent(axis), -1);
}

Value move_axis(Value x, int64_t from, int64_t to) {
  Axes order = without_axes(all_axes(x.rank()), {from});
  order.insert(order.begin() + to, from);
  return permute(x, order);
}

Value regroup(Value x, int64_t first, int64_t count, const Shape& extents) {
  Shape shape = x.shape();
  shape.erase(shape.begin() + first, shape.begin() + first + count);
  shape.insert(shape.begin() + first, extents.begin(), extents.end());
  return reshape(x, shape);
}

Value stack(std::vector<Value> parts, int64_t axis) {
  for (Value& part : parts) part = unsqueeze(part, axis);
  return concat(parts, axis);
}

Value repeated(Value x, int64_t axis, int64_t times, bool inner) {
  const Value split = unsqueeze(x, axis + inner);
  Shape shape = split.shape();
  shape[axis + inner] = times;
  const Value spread = broadcast(split, shape);
  return regroup(spread, axis, 2, {x.extent(axis) * times});
}

Value pad_or_crop(Value x, Shape before, Shape after, Scalar border) {
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const int64_t first = std::min<int64_t>(before[axis], 0),
                  last = std::min<int64_t>(after[axis], 0);
    if (first < 0 || last < 0) x = slice(x, axis, -first, x.extent(axis) + first + last);
    before[axis] -= first;
    after[axis] -= last;
  }
  return pad(x, std::move(before), std::move(after), border);
}

op::Pad padding_of(const op::Conv& conv) {
  op::Pad padding{conv.pad_before, conv.pad_after};
  for (Shape* amounts : {&padding.before, &padding.after}) amounts->insert(amounts->begin(), 2, 0);
  return padding;
}

Value fold_all(ScalarOp combine, Value x) {
  return reshape(reduce(combine, x, all_axes(x.rank())), {});
}

Value along(Value vector, int64_t axis, int64_t rank) {
  Shape shape(rank, 1);
  shape.at(axis) = numel(vector.shape());
  return reshape(vector, shape);
}

Value positions(Value x, int64_t axis) {
  return along(x.builder->iota(x.extent(axis)), axis, x.rank());
}

Value take(Value x, int64_t axis, Value index) {
  Shape shape = x.shape();
  const Shape added = index.shape();
  shape.insert(shape.erase(shape.begin() + axis), added.begin(), added.end());
  op::Reindex spread = identity_reindex(added);
  spread.shape = shape;
  for (auto& term : spread.terms) term.axis += axis;
  Axes axes = all_axes(x.rank());
  axes[axis] = op::kIndexed;
  for (int64_t later = axis + 1; later < x.rank(); ++later) axes[later] += index.rank() - 1;
  return x.builder->add(op::Gather{axes}, {x, x.builder->add(spread, {index})});
}

Value take_along(Value x, int64_t axis, Value index) {
  Axes axes = all_axes(x.rank());
  axes[axis] = op::kIndexed;
  return x.builder->add(op::Gather{axes}, {x, index});
}

}  // namespace glow
