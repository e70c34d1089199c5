#pragma once

#include <functional>
#include <vector>

#include "torch_glow/ir/graph.h"

namespace glow {

struct Folded {
  // Reads constants[i] as its Frozen input `first_constant + i`.
  Graph main;
  // The `node_strides` from before the folding, which anchors and outputs rely on. So that they
  // still fit, the nodes that were taken out stay behind in `main`, unused.
  std::vector<Strides> strides;
  int64_t first_constant = 0;
  // Each has one output, and reads only weights. It is the same graph for every plan that needs the
  // same value, whatever the activations' shapes.
  std::vector<Graph> constants;
};

// Takes out whatever is computed from weights alone, packing included, to be computed ahead of the
// calls. The graph has been through `assign_layouts`. A constant that `keeps` refuses is left to
// the calls, and what it is made from is offered in its place.
Folded fold_constants(Graph graph, const std::function<bool(const Graph&)>& keeps = nullptr);

}  // namespace glow
