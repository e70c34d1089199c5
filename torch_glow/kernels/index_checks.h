#pragma once

#include <vector>

#include "torch_glow/ir/graph.h"

namespace glow {

// Removes the checks that only test whether the indices of a Scatter or a BagSum are in range, for
// a backend whose kernels can tell that as they read them. Returns those anchors. A run has to fail
// if one of them meets an index out of range.
std::vector<Node> drop_index_checks(Graph& graph);

}  // namespace glow
