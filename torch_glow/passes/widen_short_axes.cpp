#include <algorithm>

#include "torch_glow/ir/rewrite.h"
#include "torch_glow/kernels/layouts.h"
#include "torch_glow/passes/passes.h"

namespace glow {
namespace {

// The small tensors that this pass adds are at most this share of the large ones.
constexpr int64_t kLeastRatio = 16;

// The two axes that lie innermost in a tensor, if the last is too short to fill vectors well.
struct ShortAxis {
  int64_t inner = 0, next = 0;
  Axes order;
};

std::optional<ShortAxis> short_axis(const Shape& shape, const Strides& strides, int64_t lanes) {
  const Axes order = order_of(strides);
  Axes real = order;
  std::erase_if(real, [&](int64_t axis) { return shape[axis] == 1; });
  if (real.size() < 3 || shape[real.back()] >= 4 * lanes) return std::nullopt;
  return ShortAxis{real.back(), real.end()[-2], order};
}

// Whether a factor of it is a sliding window, whose last axis is no more innermost than the next.
bool has_windows(Value x) {
  if (x.node().is_map(ScalarOp::Mul)) x = x.operand(0);
  const auto* view = x.node().as<op::Reindex>();
  return view != nullptr && std::ranges::any_of(view->terms, [&](const auto& term) {
           return std::ranges::count(view->terms, term.source, &op::Reindex::Term::source) > 1;
         });
}

std::optional<Value> fold_inner_axis_last(const op::Reduce& whole, Value x, const ShortAxis& axes,
                                          int64_t results) {
  Axes outer = whole.axes;
  if (std::erase(outer, axes.inner) == 0 || std::ranges::count(outer, axes.next) > 0 ||
      results * x.extent(axes.inner) * kLeastRatio > numel(x.shape())) {
    return std::nullopt;
  }
  const Value columns = x.builder->add(op::Layout{axes.order}, {reduce(whole.combine, x, outer)});
  return reduce(whole.combine, columns, {axes.inner});
}

Value repeated_along_inner_axis(Value x, const ShortAxis& axes) {
  const auto* reindex = x.node().as<op::Reindex>();
  if (reindex == nullptr) return x;
  op::Reindex small = *reindex;
  const auto varies = [&](int64_t axis) {
    return std::ranges::count(small.terms, axis, &op::Reindex::Term::axis) > 0;
  };
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (axis != axes.inner && !varies(axis)) small.shape[axis] = 1;
  }
  if (varies(axes.inner) || !varies(axes.next) ||
      numel(small.shape) * kLeastRatio > numel(x.shape())) {
    return x;
  }
  Builder& builder = *x.builder;
  return broadcast(builder.add(op::Layout{axes.order}, {builder.add(small, {x.operand(0)})}),
                   x.shape());
}

}  // namespace

Graph widen_short_axes(const Graph& graph, const PassOptions& options) {
  if (options.for_gpu) return graph;
  Layouts layouts(graph);
  const auto short_axis_of = [&](NodeId id) {
    return short_axis(graph[id].type.shape, layouts.strides(id), options.panel_bytes / 8);
  };
  return rewrite(
      graph, [&](Builder& builder, NodeId id, std::vector<Value> operands) -> std::optional<Value> {
        const Node& node = graph[id];
        if (const auto* whole = node.as<op::Reduce>()) {
          const auto axes = short_axis_of(node.operands[0]);
          if (!axes || has_windows(operands[0])) return std::nullopt;
          return fold_inner_axis_last(*whole, operands[0], *axes, numel(node.type.shape));
        }
        const auto axes = node.is<op::Map>() ? short_axis_of(id) : std::nullopt;
        if (!axes || has_windows(operands[0])) return std::nullopt;
        for (Value& operand : operands) operand = repeated_along_inner_axis(operand, *axes);
        return builder.add(node.op, operands);
      });
}

}  // namespace glow
