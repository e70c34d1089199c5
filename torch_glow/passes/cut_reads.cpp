#include "torch_glow/passes/cut_reads.h"

#include <algorithm>

#include "torch_glow/ir/pieces.h"
#include "torch_glow/ir/rewrite.h"
#include "torch_glow/passes/passes.h"
#include "torch_glow/passes/split_updates.h"

namespace glow {
namespace {

struct Facts {
  std::optional<int64_t> input;  // A written one, whose old elements are among its own.
  bool is_last = false;          // It is a part of an input's last value.
  bool holds_stored = false;     // One of its parts is pieced together in a place of its own.
  int64_t read = 0;              // Elements that views of it have.
  bool is_read_whole = false;
};

std::vector<Facts> facts_of(const Graph& graph, std::span<const Update> updates) {
  const std::vector<int> uses = use_counts(graph);
  std::vector<Facts> facts(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const auto* input = node.as<op::Input>();
    if (input != nullptr && std::ranges::count(updates, input->index, &Update::input) > 0)
      facts[id].input = input->index;
    if (node.is<op::Scatter>()) facts[id].input = facts[node.operands[0]].input;
    for (const NodeId part : node.operands) {
      if (!facts[id].input && (node.is_view() || node.is<op::Concat>()))
        facts[id].input = facts[part].input;
      if (node.is<op::Reindex>()) {
        facts[part].read += numel(node.type.shape);
      } else if (!node.is<op::Concat>()) {
        facts[part].is_read_whole = true;
      } else if (graph[base_of(graph, part)].is<op::Concat, op::Scatter>()) {
        facts[id].holds_stored |=
            !graph[part].is<op::Concat>() || uses[part] > 1 || facts[part].holds_stored;
      }
    }
  }
  for (const Update& update : updates) facts[graph.outputs[update.output].node].is_last = true;
  for (NodeId id = graph.size(); id-- > 0;) {
    if (!facts[id].is_last || !(graph[id].is_view() || graph[id].is<op::Concat>())) continue;
    for (const NodeId part : graph[id].operands) facts[part].is_last = true;
  }
  return facts;
}

}  // namespace

std::set<int64_t> cut_reads(Graph& graph, std::span<const Update> updates, bool may_be_in_place) {
  const std::vector<Facts> facts = facts_of(graph, updates);
  std::set<int64_t> inputs;
  std::vector<bool> is_cut(graph.size()), stays(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Facts& own = facts[id];
    if (!graph[id].is<op::Concat>() || !own.input || (own.read == 0 && !own.is_read_whole))
      continue;
    const int64_t count = numel(graph[id].type.shape);
    const bool is_in_place = may_be_in_place && own.is_last && !own.holds_stored;
    is_cut[id] = !is_in_place && !own.is_read_whole && 2 * own.read <= count &&
                 count - own.read >= kLeastSparedElements;
    stays[id] = !is_cut[id];
    if (is_cut[id]) inputs.insert(*own.input);
  }
  if (inputs.empty()) return inputs;

  std::set<NodeId> staying;  // In the new graph.
  const auto cut = [&](Builder& builder, NodeId id,
                       const std::vector<Value>& operands) -> std::optional<Value> {
    const Node& node = graph[id];
    if (stays[id]) {
      const Value same = builder.add(node.op, operands);
      staying.insert(same.id);
      return same;
    }
    if (!node.is<op::Reindex>() || !is_cut[node.operands[0]]) return std::nullopt;
    return view_of_pieces(*node.as<op::Reindex>(), operands[0],
                          [&](Value whole) { return !staying.contains(whole.id); });
  };
  graph = remove_dead_nodes(rewrite(graph, cut));
  return inputs;
}

}  // namespace glow
