// Movements of values, spelt in the builder's. Axes count from 0.
#pragma once

#include <vector>

#include "torch_glow/ir/builder.h"

namespace glow {

Shape without_axes(const Shape& shape, const Axes& axes);
// The axes from `first` to the last of `rank`.
Axes axes_from(int64_t first, int64_t rank);
// The order that undoes a permutation.
Axes inverse(const Axes& order);

Value unsqueeze(Value x, int64_t axis);
// With leading axes of extent 1.
Value with_rank(Value x, int64_t rank);
// A 0-dim value as a vector, which is how eager treats it where an axis is named.
Value at_least_1d(Value x);
// Drops the axis.
Value select(Value x, int64_t axis, int64_t index);
Value flip(Value x, int64_t axis);
Value move_axis(Value x, int64_t from, int64_t to);
// Replaces `count` axes from `first` with axes of the given extents.
Value regroup(Value x, int64_t first, int64_t count, const Shape& extents);
Value stack(std::vector<Value> parts, int64_t axis);
// Each element of the axis `times` in a row if `inner`, or else the whole axis `times` over.
Value repeated(Value x, int64_t axis, int64_t times, bool inner);
// A negative amount removes elements.
Value pad_or_crop(Value x, Shape before, Shape after, Scalar border);

// What a convolution pads its input with, along all of its axes.
op::Pad padding_of(const op::Conv& conv);
// Folds all elements into a 0-dim value.
Value fold_all(ScalarOp combine, Value x);

// A vector as a tensor of `rank` axes that runs along `axis`.
Value along(Value vector, int64_t axis, int64_t rank);
// Each element's index along `axis` of `x`, in a shape that broadcasts to that of `x`.
Value positions(Value x, int64_t axis);
// Replaces `axis` with the axes of the I64 `index`, which is clamped into range.
Value take(Value x, int64_t axis, Value index);
// result[i] = x[i, but with index[i] along `axis`].
Value take_along(Value x, int64_t axis, Value index);

}  // namespace glow
