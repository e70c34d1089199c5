#pragma once

#include <span>

#include "torch_glow/ir/graph.h"

namespace glow {

// The type of `op` applied to nodes of `graph`. Throws Unsupported for operands that do not fit.
TensorType infer_type(const Graph& graph, const Op& op, std::span<const NodeId> operands);

// Throws InternalError unless every node follows its operands and has the type that they imply.
void verify(const Graph& graph);

}  // namespace glow
