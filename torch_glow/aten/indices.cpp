#include "torch_glow/aten/indices.h"

#include <algorithm>

#include "torch_glow/aten/known.h"
#include "torch_glow/ir/error.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

Value index_within(Ref index, int64_t least, int64_t extent) {
  decline_unless(index.dtype() == DType::I64 || index.dtype() == DType::I32,
                 "expected integer indices, but got ", index.dtype());
  const Value places = index.to(DType::I64);
  require(ge(places, least) & lt(places, extent), "an index is out of range");
  return places;
}

}  // namespace

Value checked_index(Ref index, int64_t extent) { return index_within(index, 0, extent); }

Value wrapped_index(Ref index, int64_t extent) {
  const Value places = index_within(index, -extent, extent);
  return where(lt(places, 0), places + extent, places);
}

Value scatter_along(Value base, int64_t axis, Value places, Value updates,
                    std::optional<ScalarOp> combine) {
  Axes axes = all_axes(base.rank());
  axes[axis] = op::kIndexed;
  return base.builder->add(op::Scatter{axes, combine},
                           {base, updates, broadcast(places, updates.shape())});
}

AdvancedIndex advanced_index(Ref x, const std::vector<std::optional<Ref>>& indices) {
  decline_unless(std::ssize(indices) <= x.rank(), "there are more indices than axes");
  Axes indexed;
  Shape block;
  for (int64_t axis = 0; axis < std::ssize(indices); ++axis) {
    if (!indices[axis]) continue;
    decline_unless(indices[axis]->dtype() != DType::Bool && indices[axis]->dtype() != DType::U8,
                   "the shape depends on a mask's data");
    decline_unless(x.extent(axis) > 0, "an empty axis is indexed");
    indexed.push_back(axis);
    block = broadcast_shapes(block, indices[axis]->shape());
  }
  decline_unless(!indexed.empty(), "there is no index");

  // The indices' axes take the place of adjacent indexed axes, and otherwise come first.
  const bool adjacent = indexed.back() - indexed.front() + 1 == std::ssize(indexed);
  const int64_t first = adjacent ? indexed.front() : 0;
  Geometry source{without_axes(x.shape(), indexed), without_axes(x.strides(), indexed)};
  const int64_t trailing = std::ssize(source.shape) - first;
  source.shape.insert(source.shape.begin() + first, block.begin(), block.end());
  source.strides.insert(source.strides.begin() + first, block.size(), 0);

  AdvancedIndex result{Axes(x.rank(), op::kIndexed), {}, {}};
  int64_t next = 0;
  for (int64_t axis : without_axes(all_axes(x.rank()), indexed)) {
    result.axes[axis] = next + (next < first ? 0 : std::ssize(block));
    ++next;
  }
  std::vector<Geometry> geometries{source};
  for (int64_t axis : indexed) {
    const Ref index = *indices[axis];
    const Value places =
        regroup(wrapped_index(index, x.extent(axis)), index.rank(), 0, Shape(trailing, 1));
    result.operands.push_back(broadcast(places, source.shape));
    geometries.push_back({places.shape(), index.strides()});
    geometries.back().strides.resize(places.rank(), 1);
  }
  result.strides = elementwise_strides(source.shape, geometries);
  return result;
}

}  // namespace glow::aten
