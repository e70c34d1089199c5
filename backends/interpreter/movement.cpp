// Nodes that put elements in other places.
#include <algorithm>
#include <numeric>

#include "backends/interpreter/nodes.h"
#include "backends/interpreter/primitives.h"

namespace glow::interpreter {
namespace {

int64_t offset_of(const Shape& index, const Strides& strides) {
  return std::inner_product(index.begin(), index.end(), strides.begin(), int64_t{0});
}

// Copies `part` into `whole`, with its first element at `corner`.
void paste(Array& whole, const Array& part, const Shape& corner) {
  const Strides strides = contiguous_strides(whole.shape());
  walk(part.shape(), strides, offset_of(corner, strides),
       [&](int64_t i, int64_t place) { whole.copy(place, part, i); });
}

// Calls visit(i, place) for each index of `shape` and the place in `in[0]` that `axes` gives it.
// The index operands start at `in[first_index]`.
template <typename Visit>
void for_each_address(const Axes& axes, const Shape& shape, const Operands& in, size_t first_index,
                      Visit visit) {
  const Shape& extents = in[0].shape();
  const Strides strides = contiguous_strides(extents);
  Strides steps(shape.size());
  Axes indexed;
  for (int64_t axis = 0; axis < std::ssize(axes); ++axis) {
    if (axes[axis] == op::kIndexed) {
      indexed.push_back(axis);
    } else {
      steps[axes[axis]] += strides[axis];
    }
  }
  walk(shape, steps, 0, [&](int64_t i, int64_t place) {
    for (size_t k = 0; k < indexed.size(); ++k) {
      const int64_t index = in[first_index + k].integer(i);
      place += std::clamp<int64_t>(index, 0, extents[indexed[k]] - 1) * strides[indexed[k]];
    }
    visit(i, place);
  });
}

}  // namespace

Array evaluate(const op::Reindex& reindex, const TensorType& type, const Operands& in) {
  Array out(type);
  const Strides strides = contiguous_strides(in[0].shape());
  Strides steps(type.rank());
  for (const auto& term : reindex.terms) steps[term.axis] += term.step * strides[term.source];
  walk(type.shape, steps, offset_of(reindex.start, strides),
       [&](int64_t i, int64_t place) { out.copy(i, in[0], place); });
  return out;
}

Array evaluate(const op::Pad& pad, const TensorType& type, const Operands& in) {
  Array out(type);
  for (int64_t i = 0, count = out.size(); i < count; ++i) out.copy(i, in[1], 0);
  paste(out, in[0], pad.before);
  return out;
}

Array evaluate(const op::Concat& concat, const TensorType& type, const Operands& in) {
  Array out(type);
  Shape corner(type.rank());
  for (const Array& part : in) {
    paste(out, part, corner);
    corner[concat.axis] += part.shape()[concat.axis];
  }
  return out;
}

Array evaluate(const op::Gather& gather, const TensorType& type, const Operands& in) {
  Array out(type);
  for_each_address(gather.axes, type.shape, in, 1,
                   [&](int64_t i, int64_t place) { out.copy(i, in[0], place); });
  return out;
}

Array evaluate(const op::Scatter& scatter, const TensorType& type, const Operands& in) {
  if (scatter.combine && is_half(type.dtype)) {
    const auto as = [](DType dtype, const Array& x) {
      return evaluate(op::Map{ScalarOp::Cast, dtype}, {dtype, x.shape()}, {x});
    };
    Operands wide = in;
    for (const size_t i : {0, 1}) wide[i] = as(DType::F32, in[i]);
    return as(type.dtype, evaluate(scatter, wide[0].type(), wide));
  }
  Array out(type);
  paste(out, in[0], Shape(type.rank()));
  const Array& updates = in[1];
  for_each_address(scatter.axes, updates.shape(), in, 2, [&](int64_t i, int64_t place) {
    if (!scatter.combine) {
      out.copy(place, updates, i);
    } else if (is_float(type.dtype)) {
      out.set(place, primitive(*scatter.combine, out.real(place), updates.real(i)));
    } else {
      out.set(place, primitive(*scatter.combine, out.integer(place), updates.integer(i)));
    }
  });
  return out;
}

}  // namespace glow::interpreter
