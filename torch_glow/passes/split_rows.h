#pragma once

#include <vector>

#include "torch_glow/ir/graph.h"

namespace glow {

// A graph that computes a run of another's rows, in that one's memory.
struct RowPart {
  // A place in one of the whole graph's inputs or outputs.
  struct Place {
    int64_t index = 0, byte_offset = 0;
  };

  Graph graph;
  std::vector<Place> more_inputs;  // They follow the whole graph's, which keep their indices.
  int64_t first_more_input = 0;
  std::vector<Place> outputs;
};

// Cuts the batch, which is the leading axis of the first activation, into at most `count` nearly
// equal runs. The first part also makes the outputs that do not lie in memory by such rows. Returns
// nothing if a row of the results may depend on another row's floats, as through a batch's mean.
std::vector<RowPart> split_rows(const Graph& graph, int64_t count);

}  // namespace glow
