#pragma once

#include "backends/cuda/features.h"
#include "torch_glow/ir/graph.h"

namespace glow::cuda {

// What comes before `optimize`. Live weights become activations, so that whatever follows from them
// is computed on every call. Attention on doubles becomes two products around a softmax. Large half
// products lose their epilogues to the kernels after them. Thin images are padded to whole vectors.
Graph adapt_to_gpu(Graph graph, const Features& features);

// Whether eager would answer each failed check with an assertion on the device. It does for
// indices, unless the graph is a guess: where its guard fails, eager takes another branch.
bool may_assert_checks(const Graph& graph);

}  // namespace glow::cuda
