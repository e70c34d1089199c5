#pragma once

#include <vector>

#include "torch_glow/ir/graph.h"

namespace glow {

// Chooses how each node lies in memory, should it be held there: in the order of the data that it
// is computed from, and channels-last after a convolution. The graph may grow meanwhile.
class Layouts {
 public:
  explicit Layouts(const Graph& graph) : graph_(graph) {}

  // An Input's own strides, and for any other node ones without gaps.
  Strides strides(NodeId id);

 private:
  struct Leaning {
    Strides strides;  // Only their order counts; 0 is no preference.
    bool from_convolution = false;
  };

  const Leaning& leaning(NodeId id);
  Leaning derive(NodeId id) const;
  Leaning follow_operands(const Node& node) const;
  Leaning follow_reshape(const Node& node) const;

  const Graph& graph_;
  std::vector<Leaning> leanings_;
};

// The strides of every node.
std::vector<Strides> node_strides(const Graph& graph);

// Axis 0, the spatial axes, then axis 1.
Axes channels_last(int64_t rank);

// The bytes that a tensor covers, around the address of its first element.
struct Footprint {
  int64_t before = 0, bytes = 0;
};
Footprint footprint_of(const op::Input& input);

// Whether two sets of strides put every element of a shape in the same place.
bool same_placement(const Shape& shape, const Strides& a, const Strides& b);

}  // namespace glow
