#pragma once

#include "backends/cpu/target.h"
#include "torch_glow/ir/graph.h"

namespace glow::cpu {

// Throws Unsupported if most of the graph's time would go to BF16 products that PyTorch gives to
// the processor's matrix units, for which no code is generated.
void leave_to_matrix_units(const Graph& graph, const Target& target);

}  // namespace glow::cpu
