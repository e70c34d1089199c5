#pragma once

#include "backends/cuda/features.h"
#include "torch_glow/ir/graph.h"

namespace glow::cuda {

// What comes before `optimize`. Live weights become activations, so that whatever follows from them
// is computed on every call. Attention that is too large or too wide for its own kernel becomes two
// products around a softmax. Large half products lose their epilogues to the kernels after them.
Graph adapt_to_gpu(Graph graph, const Features& features);

}  // namespace glow::cuda
