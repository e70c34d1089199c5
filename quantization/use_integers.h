#pragma once

#include "torch_glow/ir/graph.h"
#include "torch_glow/runtime/backend.h"

namespace glow {

// Gives matmuls and convolutions the codes of their dequantized operands, and scales the sums
// instead. If only a matmul's weights are dequantized, and are I8 around 0, they stay narrow beside
// the floats. On the way, views, gathers, padding, joins, ReLU and max pools move codes too.
Graph use_integers(const Graph& graph, FrozenInputs frozen);

}  // namespace glow
