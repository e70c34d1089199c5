#include "torch_glow/aten/views.h"

#include <algorithm>

#include "torch_glow/ir/error.h"

namespace glow::aten {

Shape resolved_shape(Shape shape, int64_t count) {
  const auto free = std::ranges::find(shape, -1);
  int64_t rest = 1;
  for (auto extent = shape.begin(); extent != shape.end(); ++extent) {
    decline_unless(
        extent == free || (*extent >= 0 && !__builtin_mul_overflow(rest, *extent, &rest)),
        Listed{shape}, " is no shape");
  }
  decline_unless(free == shape.end() ? rest == count : rest > 0 && count % rest == 0, "the shape ",
                 Listed{shape}, " does not suit ", count, " elements");
  if (free != shape.end()) *free = count / rest;
  return shape;
}

Ref permuted(Ref x, const Axes& order) {
  decline_unless(std::ssize(order) == x.rank(), Listed{order}, " is no order of ", x.rank(),
                 " axes");
  op::Reindex reindex = identity_reindex(x.shape());
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    reindex.shape[axis] = x.extent(order[axis]);
    reindex.terms[axis].source = order[axis];
  }
  return x.view(reindex);
}

Ref sliced(Ref x, int64_t axis, int64_t start, int64_t count, int64_t step) {
  decline_unless(start >= 0 && count >= 0 && count <= x.extent(axis) - start,
                 "the slice is out of range");
  op::Reindex reindex = identity_reindex(x.shape());
  reindex.shape[axis] = count;
  reindex.start[axis] = start;
  reindex.terms[axis].step = step;
  return x.view(reindex);
}

Ref unsqueezed(Ref x, int64_t axis) {
  op::Reindex reindex = identity_reindex(x.shape());
  reindex.shape.insert(reindex.shape.begin() + axis, 1);
  for (auto& term : reindex.terms) term.axis += term.axis >= axis;
  Strides strides = x.strides();
  strides.insert(strides.begin() + axis, axis < x.rank() ? x.extent(axis) * strides[axis] : 1);
  return x.view(reindex, strides);
}

Ref expanded(Ref x, Shape shape) {
  const int64_t rank = std::ssize(shape), added = rank - x.rank();
  decline_unless(added >= 0, Listed{x.shape()}, " does not expand to ", Listed{shape});
  op::Reindex reindex{{}, Shape(x.rank()), {}};
  Strides strides(rank);
  for (int64_t axis = rank - 1; axis >= 0; --axis) {
    const int64_t source = axis - added, extent = source >= 0 ? x.extent(source) : 1;
    if (shape[axis] == -1 && source >= 0) shape[axis] = extent;
    decline_unless(shape[axis] >= 0 && (extent == 1 || extent == shape[axis]), Listed{x.shape()},
                   " does not expand to ", Listed{shape});
    if (extent != shape[axis]) continue;
    if (source >= 0) {
      reindex.terms.push_back({axis, source, 1});
      strides[axis] = x.strides()[source];
    } else if (x.rank() > 0) {
      strides[axis] = shape[axis + 1] * strides[axis + 1];
    }
  }
  reindex.shape = std::move(shape);
  return x.view(reindex, strides);
}

Ref reshaped(const Site& call, Ref x, Shape shape) {
  shape = resolved_shape(std::move(shape), numel(x.shape()));
  if (std::optional<Strides> strides = view_strides(x.geometry(), shape)) {
    return x.view(std::move(shape), *std::move(strides));
  }
  return call.fresh(reshape(x.value(), std::move(shape)), x.dtype());
}

Ref strided_like(const Site& call, Value value, Ref model) {
  if (may_overlap_itself(model.geometry())) return call.fresh_like(value, model);
  const Ref copy = call.fresh(broadcast(value, model.shape()), model.dtype(), model.strides());
  // Eager copies the whole storage.
  if (!model.knows_offset() || model.geometry().offset != 0) copy.forget_offset();
  return copy;
}

}  // namespace glow::aten
