#include "torch_glow/passes/split_updates.h"

#include <algorithm>
#include <map>
#include <utility>

#include "torch_glow/ir/rewrite.h"
#include "torch_glow/kernels/layouts.h"
#include "torch_glow/passes/cut_reads.h"
#include "torch_glow/passes/passes.h"
#include "torch_glow/passes/weights.h"

namespace glow {
namespace {

// The elements from a view's first to just past its last.
struct Extent {
  int64_t begin = 0, end = 0;

  bool contains(const Extent& other) const { return begin <= other.begin && other.end <= end; }
  bool meets(const Extent& other) const { return begin < other.end && other.begin < end; }
};

Extent extent_of(const Shape& shape, const StridedView& view) {
  Extent extent{view.offset, view.offset + 1};
  for (size_t axis = 0; axis < shape.size(); ++axis)
    (view.strides[axis] < 0 ? extent.begin : extent.end) += view.strides[axis] * (shape[axis] - 1);
  return extent;
}

Strides packed_like(const Shape& shape, const StridedView& place) {
  return dense_strides(shape, order_of(place.strides));
}

bool has_no_gaps(const Shape& shape, const StridedView& place) {
  return same_placement(shape, place.strides, packed_like(shape, place));
}

// Where a view's operand lies, given where the view does, if it only rearranges all of it.
std::optional<Strides> operand_strides(const Graph& graph, const Node& view, const Strides& own) {
  const Shape& shape = graph[view.operands[0]].type.shape;
  if (numel(shape) != numel(view.type.shape)) return std::nullopt;
  const auto* reindex = view.as<op::Reindex>();
  if (reindex == nullptr) return reshaped_strides(view.type.shape, own, shape);
  Strides strides(shape.size());
  Shape reached(shape.size(), 1), uses(own.size());
  for (const auto& [axis, source, step] : reindex->terms) {
    if (view.type.shape[axis] == 1) continue;
    if (step != 1 || reached[source] != 1 || uses[axis]++ > 0) return std::nullopt;
    reached[source] = view.type.shape[axis];
    strides[source] = own[axis];
  }
  return reached == shape ? std::optional(strides) : std::nullopt;
}

// Takes an input's new value apart.
class Pieces {
 public:
  Pieces(const Graph& graph, const std::vector<int>& uses, NodeId input, NodeId value)
      : graph_(graph), uses_(uses), input_(input), own_(graph[input].as<op::Input>()->strides) {
    add(value, {0, own_}, {});
  }

  bool pay(Waste waste) const {
    return !changed.empty() && 2 * spared_ >= numel(graph_[input_].type.shape) &&
           (waste == Waste::Any ? spared_ : stored_) >= kLeastSparedElements * std::ssize(changed);
  }

  // The Scatters that alone make this piece from the old elements, or none.
  std::vector<NodeId> scatters_of(NodeId id, const StridedView& place) const {
    std::vector<NodeId> scatters;
    for (; graph_[id].is<op::Scatter>(); id = graph_[id].operands[0]) scatters.push_back(id);
    return is_kept(id, place) ? scatters : std::vector<NodeId>();
  }

  std::vector<std::pair<NodeId, StridedView>> changed;

 private:
  // What lies between a node and the nearest Concat that it is a part of.
  struct Path {
    bool has_view = false, is_shared = false;
  };

  void add(NodeId id, StridedView place, Path path) {
    const Node& node = graph_[id];
    const Shape& shape = node.type.shape;
    if (numel(shape) == 0 || is_kept(id, place)) {
      spared_ += numel(shape);
      return;
    }
    path.is_shared |= uses_[id] > 1;
    if (node.is_view() && graph_[base_of(graph_, id)].is<op::Concat, op::Scatter>()) {
      if (const auto strides = operand_strides(graph_, node, place.strides))
        return add(node.operands[0], {place.offset, *strides}, {true, path.is_shared});
    }
    const bool is_inner = path.has_view || numel(shape) < numel(graph_[input_].type.shape);
    const bool is_block = is_inner && has_no_gaps(shape, place);
    if (node.is<op::Concat>() ? path.has_view || (is_inner && path.is_shared)
                              : is_block && node.is<op::Scatter>())
      stored_ += numel(shape);
    // A block that something reads, such as one layer's cache, is stored anyway. In a window, that
    // is done in place.
    if (node.is<op::Concat>() && !(path.is_shared && is_block)) {
      const int64_t axis = node.as<op::Concat>()->axis;
      for (const NodeId part : node.operands) {
        add(part, place, {});
        place.offset += graph_[part].type.shape[axis] * place.strides[axis];
      }
      return;
    }
    if (is_block && node.is<op::Concat, op::Scatter>()) spared_ += numel(shape);
    changed.emplace_back(id, std::move(place));
  }

  bool is_kept(NodeId id, const StridedView& place) const {
    if (base_of(graph_, id) != input_) return false;
    const std::optional<StridedView> view = as_strided(graph_, id, own_);
    return view && view->offset == place.offset &&
           same_placement(graph_[id].type.shape, view->strides, place.strides);
  }

  const Graph& graph_;
  const std::vector<int>& uses_;
  NodeId input_;
  const Strides& own_;
  int64_t spared_ = 0, stored_ = 0;  // Elements that need no copy, and those in temporaries.
};

// A view of an input that is an output, a check, or the operand of something other than a view.
struct Read {
  NodeId id = 0;
  std::optional<StridedView> view;
};

std::multimap<int64_t, Read> reads_by_input(const Graph& graph) {
  std::vector<int> uses = use_counts(graph);
  for (const Node& node : graph.nodes) {
    if (node.is_view()) --uses[node.operands[0]];
  }
  std::multimap<int64_t, Read> reads;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const auto* input = graph[base_of(graph, id)].as<op::Input>();
    if (input != nullptr && uses[id] > 0 && numel(graph[id].type.shape) > 0)
      reads.emplace(input->index, Read{id, as_strided(graph, id, input->strides)});
  }
  return reads;
}

// Gives one to each patch without gaps, unless a read lies partly inside it.
Graph with_windows(const Graph& graph, std::vector<Patch>& patches, int64_t next_input) {
  const std::multimap<int64_t, Read> reads = reads_by_input(graph);
  std::map<NodeId, std::pair<const Patch*, StridedView>> moved;
  for (Patch& patch : patches) {
    const Shape& shape = graph[graph.outputs[patch.output].node].type.shape;
    const Extent own = extent_of(shape, patch.place);
    std::vector<Read> inside;
    bool is_apart = has_no_gaps(shape, patch.place);
    for (auto [each, end] = reads.equal_range(patch.input); is_apart && each != end; ++each) {
      const Read& read = each->second;
      is_apart = read.view.has_value();
      if (!is_apart) break;
      const Extent extent = extent_of(graph[read.id].type.shape, *read.view);
      if (own.contains(extent)) inside.push_back(read);
      is_apart = own.contains(extent) || !own.meets(extent);
    }
    if (!is_apart) continue;
    patch.window = next_input++;
    for (const Read& read : inside) moved[read.id] = {&patch, *read.view};
  }

  std::map<const Patch*, Value> windows;
  return rewrite(graph, [&](Builder& builder, NodeId id, const auto&) -> std::optional<Value> {
    const auto found = moved.find(id);
    if (found == moved.end()) return std::nullopt;
    const auto& [patch, view] = found->second;
    const TensorType& type = graph[graph.outputs[patch->output].node].type;
    if (!windows.contains(patch)) {
      windows[patch] = builder.input(*patch->window, {type.dtype, {numel(type.shape)}}, {1},
                                     Binding::Activation);
    }
    op::Reindex reindex{graph[id].type.shape, {view.offset - patch->place.offset}, {}};
    for (int64_t axis = 0; axis < graph[id].type.rank(); ++axis) {
      if (view.strides[axis] != 0) reindex.terms.push_back({axis, 0, view.strides[axis]});
    }
    return builder.add(std::move(reindex), {windows[patch]});
  });
}

std::map<int64_t, NodeId> inputs_of(const Graph& graph) {
  std::map<int64_t, NodeId> inputs;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (const auto* input = graph[id].as<op::Input>()) inputs[input->index] = id;
  }
  return inputs;
}

}  // namespace

std::vector<Patch> split_updates(Graph& graph, std::span<const Update> updates, Waste waste) {
  Graph split = remove_dead_nodes(graph);
  const std::set<int64_t> cut = cut_reads(split, updates, waste == Waste::Stored);
  const std::vector<int> uses = use_counts(split);
  std::map<int64_t, NodeId> inputs = inputs_of(split);
  std::vector<Patch> patches;
  for (const Update& update : updates) {
    if (!inputs.contains(update.input)) continue;
    const Pieces pieces(split, uses, inputs[update.input], split.outputs[update.output].node);
    if (!pieces.pay(cut.contains(update.input) ? Waste::Any : waste)) continue;
    int64_t output = update.output;
    for (const auto& [id, place] : pieces.changed) {
      if (output == std::ssize(split.outputs)) split.outputs.emplace_back();
      split.outputs[output] = {id, packed_like(split[id].type.shape, place)};
      patches.push_back({update.input, std::exchange(output, std::ssize(split.outputs)), place});
    }
  }
  if (!patches.empty())
    graph = with_windows(remove_dead_nodes(std::move(split)), patches, input_count(graph));
  return patches;
}

std::vector<std::vector<ChangedPart>> changed_parts(const Graph& graph,
                                                    std::span<const Update> updates) {
  // Where nothing is shared, no block is left whole.
  const std::vector<int> uses(graph.size());
  std::map<int64_t, NodeId> inputs = inputs_of(graph);
  std::vector<std::vector<ChangedPart>> all;
  for (const Update& update : updates) {
    std::vector<ChangedPart>& parts = all.emplace_back();
    if (!inputs.contains(update.input)) continue;
    const Pieces pieces(graph, uses, inputs[update.input], graph.outputs[update.output].node);
    for (const auto& [id, place] : pieces.changed) {
      const std::vector<NodeId> scatters = pieces.scatters_of(id, place);
      if (scatters.empty()) parts.push_back({graph[id].type.shape, place});
      for (const NodeId scatter : scatters) parts.push_back({graph[id].type.shape, place, scatter});
    }
    const auto is_scattered = [](const ChangedPart& part) { return part.scatter.has_value(); };
    if (!pieces.pay(Waste::Any) && !std::ranges::all_of(parts, is_scattered)) parts.clear();
  }
  return all;
}

}  // namespace glow
