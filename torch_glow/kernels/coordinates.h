// Follows an element of a node back to the elements of its operands.
#pragma once

#include <optional>

#include "torch_glow/ir/graph.h"
#include "torch_glow/kernels/body_builder.h"

namespace glow {

// A loop for each axis longer than 1, and the coordinates that they run through.
struct Sweep {
  std::vector<Loop> loops;
  Coordinates at;
};
Sweep sweep(BodyBuilder& builder, const Shape& shape);

// Where a Map, Reshape, Reindex, Layout, Pad or Concat reads an operand for its element at `at`.
// For the last two that may lie outside the operand, and nothing is returned if it always does.
std::optional<Coordinates> operand_coordinates(BodyBuilder& builder, const Graph& graph,
                                               const Node& node, size_t operand,
                                               const Coordinates& at);

// Where a Reduce reads its operand, at the row-major position `step` within the folded axes.
Coordinates folded_coordinates(BodyBuilder& builder, const Graph& graph, const Node& node,
                               Coordinates at, const Index& step);
Shape folded_shape(const Graph& graph, const Node& reduce);

// The first node behind a chain of views.
NodeId base_of(const Graph& graph, NodeId id);

// The strides that give the same elements, in row-major order, another shape; if any do. The tensor
// is not empty.
std::optional<Strides> reshaped_strides(const Shape& from, const Strides& strides, const Shape& to);

struct StridedView {
  int64_t offset = 0;
  Strides strides;  // 0 for an axis of extent 1.
};

// A chain of views as a window on the memory of its base, if strides can express it.
std::optional<StridedView> as_strided(const Graph& graph, NodeId id, const Strides& base_strides);

// Whether every element of the source is read.
bool covers_source(const op::Reindex& reindex, const Shape& source);

}  // namespace glow
