#include "torch_glow/passes/fold_constants.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "torch_glow/kernels/coordinates.h"
#include "torch_glow/kernels/layouts.h"
#include "torch_glow/passes/weights.h"

namespace glow {
namespace {

// A result is not kept if it is this much larger than the weights behind it, unless it is small.
constexpr int64_t kMostGrowth = 64, kSmall = 1 << 16;

// For each node that can be computed ahead, the size of the largest weight behind it (0 if none).
std::vector<std::optional<int64_t>> weight_sizes(const Graph& graph) {
  const std::vector<Binding> bindings = node_bindings(graph);
  std::vector<std::optional<int64_t>> sizes(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (bindings[id] == Binding::Activation) continue;
    // Reading a few rows of a live table is cheaper than hashing it all.
    if (node.is<op::Gather>() && bindings[node.operands[0]] == Binding::Live) continue;
    std::optional<int64_t> size = node.is<op::Input>() ? numel(node.type.shape) : 0;
    for (NodeId operand : node.operands) {
      size = size && sizes[operand] ? std::max(size, sizes[operand]) : std::nullopt;
    }
    sizes[id] = size;
  }
  return sizes;
}

// Widening it as it is read costs less than hashing it, and then reading a wider copy.
bool widens_live_weight(const Graph& graph, const Node& node) {
  if (!node.is_map(ScalarOp::Cast)) return false;
  const auto* input = graph[base_of(graph, node.operands[0])].as<op::Input>();
  return input != nullptr && input->binding == Binding::Live &&
         size_of(input->type.dtype) < size_of(node.type.dtype);
}

Graph subgraph(const Graph& graph, NodeId root, Strides strides) {
  std::map<NodeId, NodeId> ids{{root, 0}};
  for (auto entry = ids.end(); entry != ids.begin();) {
    for (NodeId operand : graph[(--entry)->first].operands) ids.emplace(operand, 0);
  }
  Graph result;
  result.nodes.reserve(ids.size());
  for (auto& [old, id] : ids) {
    id = result.size();
    for (NodeId& operand : result.nodes.emplace_back(graph[old]).operands) operand = ids[operand];
  }
  result.outputs = {{result.size() - 1, std::move(strides)}};
  return result;
}

}  // namespace

Folded fold_constants(Graph graph, const std::function<bool(const Graph&)>& keeps) {
  std::vector<std::optional<int64_t>> sizes = weight_sizes(graph);
  // Outputs and checks are written on each call, and so is all that follows from them.
  for (const Output& output : graph.outputs) sizes[output.node].reset();
  for (NodeId check : graph.checks) sizes[check].reset();
  Folded folded{.strides = node_strides(graph), .first_constant = input_count(graph)};
  for (NodeId id = 0; id < graph.size(); ++id) {
    const auto& operands = graph[id].operands;
    if (std::ranges::any_of(operands, [&](NodeId operand) { return !sizes[operand]; }))
      sizes[id].reset();
  }
  std::vector<bool> wanted(graph.size());
  std::vector<std::pair<NodeId, Graph>> taken;
  for (NodeId id = graph.size(); id-- > 0;) {
    if (wanted[id] && numel(graph[id].type.shape) > kMostGrowth * sizes[id].value_or(0) + kSmall)
      sizes[id].reset();
    if (wanted[id] && widens_live_weight(graph, graph[id])) sizes[id].reset();
    if (wanted[id] && sizes[id].value_or(0) > 0 && !graph[id].is<op::Input>()) {
      Graph constant = subgraph(graph, id, folded.strides[id]);
      if (!keeps || keeps(constant)) {
        taken.emplace_back(id, std::move(constant));
      } else {
        sizes[id].reset();
      }
    }
    if (sizes[id]) continue;
    for (NodeId operand : graph[id].operands) wanted[base_of(graph, operand)] = true;
  }

  for (auto& [id, constant] : taken | std::views::reverse) {
    const int64_t index = folded.first_constant + std::ssize(folded.constants);
    folded.constants.push_back(std::move(constant));
    Node& node = graph.nodes[id];
    node.op = op::Input{index, node.type, folded.strides[id], Binding::Frozen};
    node.operands.clear();
  }
  folded.main = std::move(graph);
  return folded;
}

}  // namespace glow
