#pragma once

#include <optional>

#include "torch_glow/ir/graph.h"

namespace glow {

// A graph of the same inputs with a dense I64 output for each index of the Scatter, which holds at
// least that index's values. Nothing if that takes floats, which two graphs may round differently,
// or more than `budget` elements in all.
std::optional<Graph> index_graph(const Graph& graph, NodeId scatter, int64_t budget);

}  // namespace glow
