// What reports and profiles are told about a kernel. Nothing that runs depends on it.
#pragma once

#include <string>
#include <vector>

#include "torch_glow/ir/graph.h"

namespace glow {

struct KernelInfo {
  std::string name;    // Everything about it, in the IR's words.
  std::string method;  // A few words, such as "conv 3x3 stride 2".
  TensorType result;
  // Of the nodes that it computes, ascending, and of the one that does most of the work.
  std::vector<Origin> origins;
  Origin main = kNoOrigin;
  int64_t operations = 0;        // See `operation_count`.
  int64_t bytes = 0;             // Each element that it reads or writes counts once.
  int64_t estimated_cycles = 0;  // If the backend has an estimate.
  // Numbers that stand for the tensors which pass between an executable's kernels.
  std::vector<int32_t> reads, writes;
  bool reads_input = false;  // One that is no weight.
  bool writes_output = false;
  bool joins_previous = false;  // The two run together, so only their sum can be timed.

  // Makes it stand for both kernels.
  void absorb(const KernelInfo& other);
};

// A contraction counts a multiplication and an addition for each term of its plain sums, whichever
// algorithm computes them. Any other primitive but a cast counts one for each element, and for at
// most `points` of them.
int64_t operation_count(const Graph& graph, NodeId id, int64_t points);

// How many elements of one of its operands a node reads, at most.
int64_t elements_read(const Graph& graph, const Node& node, NodeId operand);

inline bool is_activation(const Node& node) {
  return node.is<op::Input>() && node.as<op::Input>()->binding == Binding::Activation;
}

// All but the name and the memory, for a kernel that computes `nodes` at so many points.
KernelInfo describe_work(const Graph& graph, std::span<const NodeId> nodes, NodeId root,
                         int64_t points);

}  // namespace glow
