// Decides which nodes are held in memory, and which kernel computes each of the others.
#pragma once

#include <set>
#include <vector>

#include "torch_glow/ir/graph.h"
#include "torch_glow/kernels/body_builder.h"

namespace glow {

inline constexpr NodeId kNoNode = -1;

// A node with a loop nest of its own, which reads its operands from memory.
bool is_anchor(const Node& node);
// An anchor that hands each result to a scalar body, its epilogue.
bool has_epilogue(const Node& node);
// Whether a node and the next are equal folds over operands of one shape. They share a kernel, so
// folds that read the same memory are best made one after the other.
bool is_sibling_of_next(const Graph& graph, NodeId id);
// A contraction's axes with those of its tiles' rows first and the axis of their columns last.
Axes tile_order(const Node& contraction);

// One kernel: it runs through the elements of `root`, and stores them in `target`.
struct Group {
  NodeId root = kNoNode;
  // The root itself, or a Concat of which the root is the part from `target_start` on.
  NodeId target = kNoNode;
  Shape target_start;
  // Reduces that are stored beside a root which is one, from the same pass over memory.
  std::vector<NodeId> siblings;

  // Variables are numbered from 0: one for each of the root's axes longer than 1, then any that
  // only reductions run through.
  std::vector<Loop> outer, inner;

  // The operands of Pads and Concats that the kernel may reach; it must not look at the others.
  std::set<std::pair<NodeId, size_t>> reached_parts;

  NodeId anchor = kNoNode;
  // For a contraction: its row-major position in `tile_order`, from the variables.
  Index anchor_position;
};

struct Grouping {
  static constexpr int kInlined = -1, kGiven = -2;

  std::vector<Group> groups;  // In an order in which they can run.
  // For each node, the group that stores it; or kGiven for an input or a table.
  std::vector<int> stored_by;
};

// The graph has no empty tensor but its outputs, and these are distinct computed nodes.
Grouping group_nodes(const Graph& graph, const std::vector<Strides>& strides);

}  // namespace glow
