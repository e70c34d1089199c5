#include "torch_glow/kernels/layouts.h"

#include <algorithm>
#include <cstdlib>

#include "torch_glow/kernels/coordinates.h"

namespace glow {
namespace {

// An axis without a preference goes just inside the one before it, so that the two can be merged.
Axes preferred_order(const Strides& leaning) {
  Axes order = order_of(leaning);
  std::erase_if(order, [&](int64_t axis) { return leaning[axis] == 0; });
  for (int64_t axis = 0; axis < std::ssize(leaning); ++axis) {
    if (leaning[axis] == 0)
      order.insert(axis == 0 ? order.begin() : std::ranges::find(order, axis - 1) + 1, axis);
  }
  return order;
}

Strides dense_like(const Shape& shape, const Strides& leaning) {
  return dense_strides(shape, preferred_order(leaning));
}

}  // namespace

Strides Layouts::strides(NodeId id) {
  if (const auto* input = graph_[id].as<op::Input>()) return input->strides;
  return dense_like(graph_[id].type.shape, leaning(id).strides);
}

const Layouts::Leaning& Layouts::leaning(NodeId id) {
  while (std::ssize(leanings_) <= id) {
    const auto next = static_cast<NodeId>(leanings_.size());
    Leaning result = derive(next);
    for (size_t axis = 0; axis < result.strides.size(); ++axis) {
      if (graph_[next].type.shape[axis] == 1) result.strides[axis] = 0;
    }
    leanings_.push_back(std::move(result));
  }
  return leanings_[id];
}

Layouts::Leaning Layouts::derive(NodeId id) const {
  const Node& node = graph_[id];
  const Shape& shape = node.type.shape;
  if (const auto* input = node.as<op::Input>()) return {input->strides};
  if (const auto* layout = node.as<op::Layout>()) return {dense_strides(shape, layout->order)};
  if (node.is<op::Fill>()) return {Strides(shape.size())};
  if (node.is<op::Conv>()) return {dense_strides(shape, channels_last(node.type.rank())), true};
  if (node.is<op::Reshape>()) return follow_reshape(node);
  if (node.is<op::Map, op::Pad, op::Concat, op::Reduce, op::Gather>()) return follow_operands(node);
  if (const auto* reindex = node.as<op::Reindex>()) {
    const Leaning& source = leanings_[node.operands[0]];
    Leaning result{Strides(shape.size()), source.from_convolution};
    for (const auto& term : reindex->terms) {
      result.strides[term.axis] += std::abs(term.step) * source.strides[term.source];
    }
    return result;
  }
  if (node.is<op::Attention>()) {
    // Heads that were cut from the query's rows are put back together for free.
    Axes order = preferred_order(leanings_[node.operands[0]].strides);
    std::erase(order, node.type.rank() - 1);
    order.push_back(node.type.rank() - 1);
    return {dense_strides(shape, order)};
  }
  return {contiguous_strides(shape)};
}

Layouts::Leaning Layouts::follow_operands(const Node& node) const {
  const auto* gather = node.as<op::Gather>();
  const Leaning* best = nullptr;
  std::pair<int64_t, bool> best_claim{0, false};
  for (NodeId operand : node.operands) {
    const Leaning& candidate = leanings_[operand];
    if (candidate.strides.size() != node.type.shape.size()) continue;
    std::pair<int64_t, bool> claim{1, candidate.from_convolution};
    for (size_t axis = 0; axis < candidate.strides.size(); ++axis) {
      if (candidate.strides[axis] != 0) claim.first *= graph_[operand].type.shape[axis];
    }
    // A gather's source counts only where its axes keep their meaning, as in resizing.
    if (gather != nullptr && operand == node.operands[0]) {
      for (int64_t axis = 0; axis < node.type.rank(); ++axis) {
        if (gather->axes[axis] != op::kIndexed && gather->axes[axis] != axis) claim.first = 0;
      }
    }
    if (claim > best_claim) std::tie(best, best_claim) = std::pair(&candidate, claim);
  }
  if (best == nullptr) return {contiguous_strides(node.type.shape)};
  Leaning result{dense_like(node.type.shape, best->strides), best->from_convolution};
  for (size_t axis = 0; axis < result.strides.size() && node.is<op::Map>(); ++axis) {
    if (best->strides[axis] == 0) result.strides[axis] = 0;
  }
  return result;
}

Layouts::Leaning Layouts::follow_reshape(const Node& node) const {
  const Leaning& source = leanings_[node.operands[0]];
  const Shape &from = graph_[node.operands[0]].type.shape, &to = node.type.shape;
  auto strides = numel(to) > 0 ? reshaped_strides(from, source.strides, to) : std::nullopt;
  return strides ? Leaning{std::move(*strides), source.from_convolution}
                 : Leaning{contiguous_strides(to)};
}

std::vector<Strides> node_strides(const Graph& graph) {
  Layouts layouts(graph);
  std::vector<Strides> strides;
  strides.reserve(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) strides.push_back(layouts.strides(id));
  return strides;
}

Axes channels_last(int64_t rank) {
  Axes order = all_axes(rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

Footprint footprint_of(const op::Input& input) {
  if (numel(input.type.shape) == 0) return {};
  int64_t low = 0, high = 0;
  for (size_t axis = 0; axis < input.strides.size(); ++axis) {
    const int64_t stride = input.strides[axis];
    (stride < 0 ? low : high) += stride * (input.type.shape[axis] - 1);
  }
  const int64_t size = size_of(input.type.dtype);
  return {-low * size, (high - low + 1) * size};
}

bool same_placement(const Shape& shape, const Strides& a, const Strides& b) {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && a[axis] != b[axis]) return false;
  }
  return true;
}

}  // namespace glow
