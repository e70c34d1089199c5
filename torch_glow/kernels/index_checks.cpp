#include "torch_glow/kernels/index_checks.h"

#include <algorithm>
#include <map>
#include <optional>

#include "torch_glow/kernels/coordinates.h"

namespace glow {
namespace {

using enum ScalarOp;

// An index tensor, and the extent that its elements must be below.
using Bound = std::pair<NodeId, int64_t>;

// The bound that is enough for a check to hold. A long fold may have been split into parts.
std::optional<Bound> bound_of(const Graph& graph, NodeId id) {
  const auto passes_on = [](const Node& node) {
    return node.is_view() || node.is<op::Layout>() ||
           (node.is<op::Reduce>() && node.as<op::Reduce>()->combine == Min);
  };
  while (passes_on(graph[id])) id = graph[id].operands[0];
  const Node& node = graph[id];
  if (node.is_map(Min)) {
    const std::optional<Bound> bound = bound_of(graph, node.operands[0]);
    return bound && bound == bound_of(graph, node.operands[1]) ? bound : std::nullopt;
  }
  if (!node.is_map(And)) return std::nullopt;
  const Node &above = graph[node.operands[0]], &below = graph[node.operands[1]];
  if (!above.is_map(Le) || !below.is_map(Lt) || above.operands[1] != below.operands[0])
    return std::nullopt;
  const auto *least = graph[above.operands[0]].as<op::Fill>(),
             *extent = graph[below.operands[1]].as<op::Fill>();
  if (least == nullptr || extent == nullptr || least->value.bits != 0) return std::nullopt;
  return Bound{below.operands[0], extent->value.bits};
}

// The index operand of a Scatter that has only one, or of a BagSum.
std::optional<Bound> indices_of(const Graph& graph, const Node& node) {
  if (node.is<op::BagSum>()) return Bound{node.operands[1], graph[node.operands[0]].type.shape[0]};
  const auto* scatter = node.as<op::Scatter>();
  if (scatter == nullptr || node.operands.size() != 3) return std::nullopt;
  const auto axis = std::ranges::find(scatter->axes, op::kIndexed) - scatter->axes.begin();
  return Bound{node.operands[2], node.type.shape[axis]};
}

bool has_all_of_operand(const Graph& graph, const Node& node) {
  const auto* reindex = node.as<op::Reindex>();
  return node.is<op::Reshape, op::Layout>() ||
         (reindex != nullptr && covers_source(*reindex, graph[node.operands[0]].type.shape));
}

}  // namespace

std::vector<Node> drop_index_checks(Graph& graph) {
  std::map<Bound, NodeId> readers;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const std::optional<Bound> read = indices_of(graph, graph[id]);
    if (!read) continue;
    for (NodeId indices = read->first;; indices = graph[indices].operands[0]) {
      readers[{indices, read->second}] = id;
      if (!has_all_of_operand(graph, graph[indices])) break;
    }
  }
  // An anchor that no output needs may never run.
  std::vector<bool> is_needed(graph.size());
  for (const Output& output : graph.outputs) is_needed[output.node] = true;
  for (NodeId id = graph.size(); id-- > 0;) {
    if (!is_needed[id]) continue;
    for (NodeId operand : graph[id].operands) is_needed[operand] = true;
  }
  std::vector<Node> anchors;
  std::erase_if(graph.checks, [&](NodeId check) {
    const std::optional<Bound> bound = bound_of(graph, check);
    const auto reader = bound ? readers.find(*bound) : readers.end();
    if (reader == readers.end() || !is_needed[reader->second]) return false;
    anchors.push_back(graph[reader->second]);
    return true;
  });
  return anchors;
}

}  // namespace glow
