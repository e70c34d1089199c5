// Views of tensors that several families of rules share. Axes are already wrapped.
#pragma once

#include "torch_glow/aten/site.h"

namespace glow::aten {

// Works out an extent of -1, and declines a shape that does not hold `count` elements.
Shape resolved_shape(Shape shape, int64_t count);

Ref permuted(Ref x, const Axes& order);
Ref sliced(Ref x, int64_t axis, int64_t start, int64_t count, int64_t step = 1);
Ref unsqueezed(Ref x, int64_t axis);
// An extent of -1 keeps that of `x`.
Ref expanded(Ref x, Shape shape);
// A view where the strides allow one, and otherwise a copy. One extent may be -1.
Ref reshaped(const Site& call, Ref x, Shape shape);
// A new tensor with the dtype and the strides of `model`, gaps included, unless it overlaps itself.
// One with gaps cannot leave the group.
Ref strided_like(const Site& call, Value value, Ref model);

}  // namespace glow::aten
