#include "torch_glow/kernels/grouping.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <set>

#include "torch_glow/kernels/coordinates.h"
#include "torch_glow/kernels/layouts.h"

// Nodes are visited from last to first. Each knows by then which kernels want which of its
// elements, and is either computed in place by all of them, or stored and loaded.

namespace glow {
namespace {

// Up to this cost, computing a value again is no slower than storing and loading it.
constexpr int kCheapCost = 8;
// These bound the code of one kernel, and with it the compile time.
constexpr size_t kMostCopies = 4;
constexpr int kMostNodes = 256;
// Views that do not compose leave divisions behind, and LLVM takes cubic time over a long chain.
constexpr InstrId kMostIndexSteps = 64;
// A Concat of more parts is written part by part, instead of selecting among them per element.
constexpr size_t kMostSelectedParts = 2;
// So many elements stay in the first-level cache, in whatever order they are stored.
constexpr int64_t kMostScattered = 4096;

struct Demand {
  int group = 0;
  Coordinates at;
  // Whether the coordinates stay within the node, and reach all of it.
  bool covers = true;
};

// What lies behind a node, up to the nearest nodes that are sure to be in memory.
struct Upstream {
  int cost = 0;
  bool contraction = false, reduction = false;
  int64_t reduced = 0;  // The most elements that one of those reductions reads.
};

class Grouper {
 public:
  Grouper(const Graph& graph, const std::vector<Strides>& strides)
      : graph_(graph),
        strides_(strides),
        uses_(use_counts(graph)),
        upstream_(graph.size()),
        demands_(graph.size()),
        readers_(graph.size()),
        leaves_(graph.size()),
        stored_by_(graph.size(), Grouping::kInlined) {
    for (const Output& output : graph.outputs) leaves_[output.node] = true;
    for (NodeId check : graph.checks) leaves_[check] = true;
    for (NodeId id = 0; id < graph.size(); ++id) upstream_[id] = upstream_of(graph[id]);
  }

  Grouping run() {
    for (NodeId id = graph_.size(); id-- > 0;) visit(id);
    // Groups were made from last to first.
    Grouping result{{}, stored_by_};
    for (State& state : states_ | std::views::reverse)
      result.groups.push_back(std::move(state.group));
    for (int& group : result.stored_by) {
      if (group >= 0) group = static_cast<int>(states_.size()) - 1 - group;
    }
    return result;
  }

 private:
  struct State {
    Group group;
    BodyBuilder builder;
    Coordinates root_at;
    bool reduces = false;
    int nodes = 0, views = 0;
  };

  Upstream upstream_of(const Node& node) const {
    if (is_anchor(node)) return {0, has_epilogue(node), false};
    if (node.is<op::Reduce>()) return {0, false, true, numel(graph_[node.operands[0]].type.shape)};
    Upstream result;
    if (node.is<op::Layout>()) return result;
    if (const auto* map = node.as<op::Map>()) result.cost = info(map->op).cost;
    // Half types are widened before every operator, and would otherwise fuse less than floats.
    if (node.is_map(ScalarOp::Cast) && is_half(graph_[node.operands[0]].type.dtype))
      result.cost = 0;
    if (node.is<op::Gather, op::Pad, op::Concat>()) result.cost = 3;
    for (NodeId operand : node.operands) {
      const Upstream& other = upstream_[operand];

      // What is broadcast is decided on its own, when its turn comes.
      if (numel(graph_[base_of(graph_, operand)].type.shape) < numel(node.type.shape) &&
          node.is<op::Map>()) {
        continue;
      }
      result.cost = std::min(result.cost + other.cost, 100 * kCheapCost);
      result.contraction |= other.contraction;
      result.reduction |= other.reduction;
      result.reduced = std::max(result.reduced, other.reduced);
    }
    return result;
  }

  void visit(NodeId id) {
    const Node& node = graph_[id];
    if (node.is<op::Input, op::Constant>()) {
      stored_by_[id] = Grouping::kGiven;
      return;
    }
    std::vector<Demand> demands = std::move(demands_[id]);
    const bool in_memory = leaves_[id] || !readers_[id].empty();
    if (numel(node.type.shape) == 0 || (demands.empty() && !in_memory)) return;

    if (!in_memory && !node.is<op::Layout>() && try_inline(id, demands)) return;
    if (try_store_in_reader(id, demands) || try_join_sibling(id)) return;
    if (node.is<op::Concat>()) {
      open_parts(id, id, Shape(node.type.shape.size()));
    } else {
      const Demand whole = open_group(id, id, Shape(node.type.shape.size()));
      absorb(id, whole);
    }
    stored_by_[id] = static_cast<int>(states_.size()) - 1;
  }

  // A Concat that is only a part of another is never stored on its own.
  void open_parts(NodeId joined, NodeId target, Shape start) {
    const int64_t axis = graph_[joined].as<op::Concat>()->axis;
    for (NodeId part : graph_[joined].operands) {
      if (graph_[part].is<op::Concat>() && uses_[part] == 1) {
        open_parts(part, target, start);
      } else {
        demand(part, open_group(part, target, start));
      }
      start[axis] += graph_[part].type.shape[axis];
    }
  }

  Demand open_group(NodeId root, NodeId target, Shape start) {
    State& state = states_.emplace_back();
    Sweep all = sweep(state.builder, graph_[root].type.shape);
    state.group = {
        .root = root, .target = target, .target_start = std::move(start), .outer = all.loops};
    state.root_at = all.at;
    return {static_cast<int>(states_.size()) - 1, std::move(all.at)};
  }

  bool try_inline(NodeId id, const std::vector<Demand>& demands) {
    const Node& node = graph_[id];
    if (is_anchor(node) || node.is<op::Reduce>()) {
      return demands.size() == 1 && absorb(id, demands[0]);
    }
    const auto is_crowded = [&](const Demand& wanted) { return is_full_of_views(wanted.group); };
    if (node.is_view() ? std::ranges::any_of(demands, is_crowded)
                       : !node.is<op::Fill, op::Iota>() && !worth_inlining(id, demands))
      return false;
    for (const Demand& wanted : demands) absorb(id, wanted);
    return true;
  }

  bool is_full_of_views(int group) const {
    const State& state = states_[group];
    return state.views > kMostNodes || state.builder.body.size() > kMostIndexSteps;
  }

  bool worth_inlining(NodeId id, const std::vector<Demand>& demands) const {
    const Node& node = graph_[id];
    const Upstream& behind = upstream_[id];
    if (demands.size() > kMostCopies) return false;
    if (node.is<op::Concat>() && (node.operands.size() > kMostSelectedParts || behind.contraction ||
                                  behind.cost > 4 * kCheapCost)) {
      return false;
    }
    double evaluations = 0, distinct = 0;
    for (const Demand& wanted : demands) {
      const State& state = states_[wanted.group];
      if (state.nodes > kMostNodes) return false;
      // Codes take a quarter of the memory of the sums that they are made from.
      if (state.reduces && behind.contraction && node.is_map(ScalarOp::Cast) &&
          size_of(node.type.dtype) == 1)
        return false;
      evaluations += static_cast<double>(trip_count(all_loops(state.group)));
      distinct += static_cast<double>(trip_count(loops_in(wanted)));
    }
    const auto size = static_cast<double>(numel(node.type.shape));
    if (evaluations <= 1.25 * size) return true;
    // A Pad is only a test, and storing it would stand between a contraction and its epilogue.
    if (node.is<op::Pad>()) return true;
    if (behind.contraction) return false;

    const bool one_kernel = std::ranges::all_of(
        demands, [&](const Demand& wanted) { return wanted.group == demands[0].group; });
    if (!one_kernel) return behind.cost <= 1 && !behind.reduction;
    // A value per row is computed outside the row's loop, and a single one outside all loops.
    if (distinct <= size && (behind.reduction || size == 1)) return true;
    return behind.cost <= kCheapCost;
  }

  // The first kernel that wants a node may store it for the others on the way.
  bool try_store_in_reader(NodeId id, const std::vector<Demand>& demands) {
    const Node& node = graph_[id];
    if (demands.empty() || is_anchor(node) || node.is<op::Concat, op::Layout>()) return false;
    const Demand& first = *std::ranges::max_element(demands, {}, &Demand::group);
    const State& state = states_[first.group];
    if (std::ranges::count(demands, first.group, &Demand::group) > 1 ||
        std::ranges::any_of(readers_[id], [&](int reader) { return reader >= first.group; }) ||
        state.nodes > kMostNodes || is_full_of_views(first.group) || !is_bijective(id, first)) {
      return false;
    }
    // It would be better placed in the contraction's epilogue.
    if (upstream_[id].contraction && state.reduces && !is_row_kernel(state.group)) return false;
    const std::vector<Loop> loops = loops_in(first);
    // A row's statistic, such as one that a norm saves, is made by the kernel that applies it.
    if (leaves_[id] && !state.reduces && state.group.anchor == kNoNode && !node.is<op::Reduce>() &&
        loops.size() < state.group.outer.size() &&
        upstream_[id].reduced == trip_count(state.group.outer)) {
      make_row_kernel(states_[first.group], loops);
    }
    const bool once = loops.size() == all_loops(state.group).size() ||
                      (state.reduces && same_loops(loops, state.group.outer));
    if (!once || !absorb(id, first)) return false;
    stored_by_[id] = first.group;
    return true;
  }

  bool try_join_sibling(NodeId id) {
    const int latest = static_cast<int>(states_.size()) - 1;
    if (!is_sibling_of_next(graph_, id) || stored_by_[id + 1] != latest || latest < 0) return false;
    State& state = states_.back();
    Group& group = state.group;
    if ((group.siblings.empty() ? group.root : group.siblings.back()) != id + 1 ||
        !absorb(id, {latest, state.root_at})) {
      return false;
    }
    group.siblings.push_back(id);
    stored_by_[id] = latest;
    return true;
  }

  // Makes a kernel compute the node. That can fail only for an anchor or a Reduce, and never for a
  // kernel's root.
  bool absorb(NodeId id, const Demand& wanted) {
    const Node& node = graph_[id];
    State& state = states_[wanted.group];
    if (is_anchor(node)) return absorb_anchor(id, wanted);
    if (node.is<op::Reduce>()) return absorb_reduce(id, wanted);
    ++(node.is_view() ? state.views : state.nodes);

    for (size_t i = 0; i < node.operands.size(); ++i) {
      const NodeId operand = node.operands[i];
      if (node.is<op::Gather>()) {
        if (i > 0) {
          demand(operand, wanted);
        } else if (!graph_[base_of(graph_, operand)].is<op::Fill, op::Iota>()) {
          readers_[base_of(graph_, operand)].push_back(wanted.group);
        }
        continue;
      }
      auto at = operand_coordinates(state.builder, graph_, node, i, wanted.at);
      if (!at) continue;
      if (node.is<op::Pad, op::Concat>()) state.group.reached_parts.emplace(id, i);
      const auto* reindex = node.as<op::Reindex>();
      const bool covers = wanted.covers && !node.is<op::Pad, op::Concat>() &&
                          (!reindex || covers_source(*reindex, graph_[operand].type.shape));
      demand(operand, {wanted.group, std::move(*at), covers});
    }
    return true;
  }

  bool absorb_anchor(NodeId id, const Demand& wanted) {
    const Node& node = graph_[id];
    State& state = states_[wanted.group];
    Group& group = state.group;
    if (has_epilogue(node)) {
      if (group.anchor != kNoNode || state.reduces || !is_bijective(id, wanted) ||
          trip_count(group.outer) != numel(node.type.shape)) {
        return false;
      }
      const Index position = dot(wanted.at, dense_strides(node.type.shape, tile_order(node)));
      const bool invertible = std::ranges::all_of(position.terms, [&](const Index::Term& term) {
        return term.coefficient > 0 && state.builder.body[term.value].kind == Instr::Kind::Variable;
      });
      const int64_t columns = node.type.shape[tile_order(node).back()];
      if (!invertible || (id != group.target && scatters_rows(group, position, columns)))
        return false;
      group.anchor_position = position;
    } else if (group.target != id) {
      return false;
    }
    group.anchor = id;
    for (NodeId operand : node.operands) readers_[base_of(graph_, operand)].push_back(wanted.group);
    return true;
  }

  // Whether a row of a large result, which has this many columns, would not be stored in one piece.
  // A kernel of its own moves it a cache line at a time.
  bool scatters_rows(const Group& group, const Index& position, int64_t columns) const {
    const Shape& shape = graph_[group.root].type.shape;
    const Strides& strides = strides_[group.target];
    InstrId variable = 0;
    for (size_t axis = 0; axis < shape.size() && numel(shape) > kMostScattered; ++axis) {
      const int64_t step = shape[axis] > 1 ? position.coefficient(variable++) : INT64_MAX;
      if ((step == 1 || step < columns) && strides[axis] != step) return true;
    }
    return false;
  }

  bool absorb_reduce(NodeId id, const Demand& wanted) {
    const Node& node = graph_[id];
    State& state = states_[wanted.group];
    Group& group = state.group;
    if (group.anchor != kNoNode || !is_bijective(id, wanted)) return false;
    const std::vector<Loop> rows = loops_in(wanted);
    const Shape folded = folded_shape(graph_, node);

    if (state.reduces) {
      if (!same_loops(rows, group.outer) || trip_count(group.inner) != numel(folded)) return false;
    } else if (rows.size() == group.outer.size()) {
      group.inner = sweep(state.builder, folded).loops;
    } else {
      if (trip_count(group.outer) != trip_count(rows) * numel(folded)) return false;
      make_row_kernel(state, rows);
    }
    state.reduces = true;
    demand(node.operands[0], {wanted.group, folded_coordinates(state.builder, graph_, node,
                                                               wanted.at, flatten(group.inner))});
    return true;
  }

  // The loops other than `rows` become the inner ones.
  static void make_row_kernel(State& state, const std::vector<Loop>& rows) {
    for (const Loop& loop : state.group.outer) {
      if (std::ranges::count(rows, loop.variable, &Loop::variable) == 0)
        state.group.inner.push_back(loop);
    }
    state.group.outer = rows;
    state.reduces = true;
  }

  void demand(NodeId id, Demand wanted) {
    for (Demand& other : demands_[id]) {
      if (other.group == wanted.group && other.at == wanted.at) {
        other.covers |= wanted.covers;
        return;
      }
    }
    demands_[id].push_back(std::move(wanted));
  }

  // Whether the loops that the coordinates depend on reach each element exactly once.
  bool is_bijective(NodeId id, const Demand& wanted) const {
    return wanted.covers && trip_count(loops_in(wanted)) == numel(graph_[id].type.shape);
  }

  std::vector<Loop> loops_in(const Demand& wanted) const {
    const State& state = states_[wanted.group];
    std::vector<bool> used(state.builder.body.size());
    for (const Index& index : wanted.at) {
      for (const auto& term : index.terms) used[term.value] = true;
    }
    for (InstrId id = state.builder.body.size(); id-- > 0;) {
      if (used[id])
        Instr::for_each_use(state.builder.body[id], [&](InstrId use) { used[use] = true; });
    }
    std::vector<Loop> loops = all_loops(state.group);
    std::erase_if(loops, [&](const Loop& loop) { return !used[loop.variable]; });
    return loops;
  }

  bool is_row_kernel(const Group& group) const {
    return trip_count(all_loops(group)) == numel(graph_[group.root].type.shape);
  }

  static std::vector<Loop> all_loops(const Group& group) {
    std::vector<Loop> loops = group.outer;
    loops.insert(loops.end(), group.inner.begin(), group.inner.end());
    return loops;
  }

  static bool same_loops(const std::vector<Loop>& a, const std::vector<Loop>& b) {
    return std::ranges::equal(a, b, {}, &Loop::variable, &Loop::variable);
  }

  const Graph& graph_;
  const std::vector<Strides>& strides_;
  std::vector<int> uses_;
  std::vector<Upstream> upstream_;
  std::vector<std::vector<Demand>> demands_;
  std::vector<std::vector<int>> readers_;  // The groups that need the node in memory.
  std::vector<bool> leaves_;               // Whether the node is an output or a check.
  std::vector<int> stored_by_;
  std::vector<State> states_;
};

}  // namespace

bool has_epilogue(const Node& node) { return node.is<op::MatMul, op::Conv, op::Attention>(); }

bool is_anchor(const Node& node) {
  return has_epilogue(node) || node.is<op::Scatter, op::Scan, op::ArgSort, op::BagSum,
                                       op::WeightGradient, op::Recurrence>();
}

bool is_sibling_of_next(const Graph& graph, NodeId id) {
  if (id + 1 >= graph.size()) return false;
  const Node &first = graph[id], &second = graph[id + 1];
  return first.is<op::Reduce>() && first.op == second.op && second.operands[0] != id &&
         graph[first.operands[0]].type.shape == graph[second.operands[0]].type.shape;
}

Axes tile_order(const Node& contraction) {
  const int64_t rank = contraction.type.rank();
  return contraction.is<op::Conv>() ? channels_last(rank) : all_axes(rank);
}

Grouping group_nodes(const Graph& graph, const std::vector<Strides>& strides) {
  return Grouper(graph, strides).run();
}

}  // namespace glow
