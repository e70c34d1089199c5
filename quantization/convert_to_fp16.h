#pragma once

#include "torch_glow/ir/graph.h"

namespace glow {

// Casts to F16 the F32 operands of matmuls, convolutions and attention (but not its mask), and the
// F32 weight tables that are gathered from. Sums, pointwise results, inputs and outputs keep their
// types. With `clip`, a finite or infinite value beyond +-65504 becomes +-65504.
Graph convert_to_fp16(const Graph& graph, bool clip);

}  // namespace glow
