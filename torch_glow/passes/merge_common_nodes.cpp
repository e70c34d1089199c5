#include <algorithm>
#include <unordered_map>

#include "torch_glow/ir/rewrite.h"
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
  std::unordered_multimap<uint64_t, Value> seen;
  Graph result =
      rewrite(graph, [&](Builder& builder, NodeId id, const std::vector<Value>& operands) {
        const Value value = builder.add(graph[id].op, operands);
        const uint64_t key = hash(value.node());
        for (auto [entry, end] = seen.equal_range(key); entry != end; ++entry) {
          if (entry->second.node() == value.node()) return entry->second;
        }
        seen.emplace(key, value);
        return value;
      });
  std::ranges::sort(result.checks);
  result.checks.erase(std::ranges::unique(result.checks).begin(), result.checks.end());
  return result;
}

}  // namespace glow
