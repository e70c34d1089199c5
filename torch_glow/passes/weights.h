#pragma once

#include <vector>

#include "torch_glow/ir/graph.h"

namespace glow {

// For each node, the most changeable binding among the inputs that it depends on; Frozen if none.
std::vector<Binding> node_bindings(const Graph& graph);

}  // namespace glow
