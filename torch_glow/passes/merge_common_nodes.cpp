#include <algorithm>
#include <unordered_set>

#include "torch_glow/passes/passes.h"

namespace glow {
namespace {

// Covers what tells most nodes apart; equality decides.
uint64_t hash(const Node& node) {
  uint64_t state = node.op.index();
  const auto mix = [&](int64_t value) {
    state = (state ^ static_cast<uint64_t>(value)) * 0x100000001b3;
  };
  for (NodeId operand : node.operands) mix(operand);
  for (int64_t extent : node.type.shape) mix(extent);
  if (const auto* input = node.as<op::Input>()) mix(input->index);
  if (const auto* fill = node.as<op::Fill>()) mix(fill->value.bits);
  if (const auto* reindex = node.as<op::Reindex>()) std::ranges::for_each(reindex->start, mix);
  return state;
}

}  // namespace

Graph merge_common_nodes(const Graph& graph, const PassOptions&) {
  // Merging changes no node's kind or type, so the builder would have nothing to add.
  Graph result{{}, graph.outputs, graph.checks};
  result.nodes.reserve(graph.nodes.size());
  const auto hash_of = [&](NodeId id) { return hash(result[id]); };
  const auto are_equal = [&](NodeId a, NodeId b) { return result[a] == result[b]; };
  std::unordered_set<NodeId, decltype(hash_of), decltype(are_equal)> seen(graph.nodes.size(),
                                                                          hash_of, are_equal);
  std::vector<NodeId> ids;
  for (const Node& node : graph.nodes) {
    for (NodeId& operand : result.nodes.emplace_back(node).operands) operand = ids[operand];
    const auto [first, is_new] = seen.insert(result.size() - 1);
    ids.push_back(*first);
    if (!is_new) result.nodes.pop_back();
  }
  for (Output& output : result.outputs) output.node = ids[output.node];
  for (NodeId& check : result.checks) check = ids[check];
  std::ranges::sort(result.checks);
  result.checks.erase(std::ranges::unique(result.checks).begin(), result.checks.end());
  return result;
}

}  // namespace glow
