#include "torch_glow/kernels/coordinates.h"

#include <algorithm>

namespace glow {
namespace {

// Axes are regrouped in the shortest runs that hold equally many elements, so that an axis which is
// neither split nor merged keeps its index as it is.
Coordinates reshaped(BodyBuilder& builder, const Coordinates& at, const Shape& from,
                     const Shape& to) {
  Coordinates result;
  size_t i = 0, j = 0;
  while (i < from.size() || j < to.size()) {
    Index position;
    Shape run;
    int64_t taken = 1, given = 1;
    do {
      if (j == to.size() || (i < from.size() && taken <= given)) {
        if (from[i] != 1) position = position * from[i] + at[i];
        taken *= from[i++];
      } else {
        run.push_back(to[j]);
        given *= to[j++];
      }
    } while (taken != given);
    // Remainders of remainders would multiply their coefficients without end, so a position whose
    // range is no longer known becomes a value of its own.
    if (run.size() > 1 && !is_affine(builder.body, position) &&
        builder.known_within(position, given) != true) {
      position = builder.clamped(builder.position(position), given);
    }
    for (Index& index : builder.unflatten(position, run)) result.push_back(std::move(index));
  }
  return result;
}

// Most chains of views have strides at every step, which takes no index arithmetic to find.
std::optional<StridedView> step_by_step(const Graph& graph, NodeId id,
                                        const Strides& base_strides) {
  const Node& node = graph[id];
  if (!node.is_view()) return StridedView{0, base_strides};
  const std::optional<StridedView> source = step_by_step(graph, node.operands[0], base_strides);
  if (!source || numel(node.type.shape) == 0) return std::nullopt;
  if (const auto* reindex = node.as<op::Reindex>()) {
    StridedView view{source->offset, Strides(reindex->shape.size())};
    for (size_t axis = 0; axis < reindex->start.size(); ++axis)
      view.offset += reindex->start[axis] * source->strides[axis];
    for (const auto& term : reindex->terms)
      view.strides[term.axis] += term.step * source->strides[term.source];
    return view;
  }
  auto strides =
      reshaped_strides(graph[node.operands[0]].type.shape, source->strides, node.type.shape);
  if (!strides) return std::nullopt;
  return StridedView{source->offset, std::move(*strides)};
}

}  // namespace

Sweep sweep(BodyBuilder& builder, const Shape& shape) {
  Sweep result{{}, Coordinates(shape.size())};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    result.loops.push_back(builder.variable(shape[axis]));
    result.at[axis] = Index::of(result.loops.back().variable);
  }
  return result;
}

std::optional<Coordinates> operand_coordinates(BodyBuilder& builder, const Graph& graph,
                                               const Node& node, size_t operand,
                                               const Coordinates& at) {
  const Shape& shape = graph[node.operands[operand]].type.shape;
  if (node.is<op::Reshape>()) return reshaped(builder, at, node.type.shape, shape);
  if (const auto* reindex = node.as<op::Reindex>()) {
    Coordinates source;
    for (int64_t start : reindex->start) source.push_back({start, {}});
    for (const auto& term : reindex->terms) {
      source[term.source] = source[term.source] + at[term.axis] * term.step;
    }
    return source;
  }
  Coordinates source = at;
  if (const auto* pad = node.as<op::Pad>()) {
    if (operand == 1) return Coordinates{};
    for (size_t axis = 0; axis < at.size(); ++axis) source[axis].offset -= pad->before[axis];
  } else if (const auto* concat = node.as<op::Concat>()) {
    for (size_t i = 0; i < operand; ++i) {
      source[concat->axis].offset -= graph[node.operands[i]].type.shape[concat->axis];
    }
  } else {
    return source;
  }
  for (size_t axis = 0; axis < at.size(); ++axis) {
    if (builder.known_within(source[axis], shape[axis]) == false) return std::nullopt;
  }
  return source;
}

Shape folded_shape(const Graph& graph, const Node& reduce) {
  Shape shape;
  for (int64_t axis : reduce.as<op::Reduce>()->axes) {
    shape.push_back(graph[reduce.operands[0]].type.shape[axis]);
  }
  return shape;
}

Coordinates folded_coordinates(BodyBuilder& builder, const Graph& graph, const Node& node,
                               Coordinates at, const Index& step) {
  const Coordinates folded = builder.unflatten(step, folded_shape(graph, node));
  const Axes& axes = node.as<op::Reduce>()->axes;
  for (size_t i = 0; i < axes.size(); ++i) at[axes[i]] = folded[i];
  return at;
}

bool covers_source(const op::Reindex& reindex, const Shape& source) {
  Shape reached(source.size(), 1), readers(reindex.shape.size());
  for (const auto& term : reindex.terms) {
    if (std::abs(term.step) != 1 || reached[term.source] != 1 || ++readers[term.axis] > 1) {
      return false;
    }
    reached[term.source] = reindex.shape[term.axis];
  }
  return reached == source;
}

NodeId base_of(const Graph& graph, NodeId id) {
  while (graph[id].is_view()) id = graph[id].operands[0];
  return id;
}

std::optional<Strides> reshaped_strides(const Shape& from, const Strides& strides,
                                        const Shape& to) {
  // From the innermost axis, each run of evenly spaced elements is dealt out to whole new axes.
  Strides result(to.size());
  int64_t target = std::ssize(to) - 1;
  for (int64_t axis = std::ssize(from) - 1; axis >= 0;) {
    const int64_t step = strides[axis];
    int64_t run = from[axis--];
    while (axis >= 0 && (from[axis] == 1 || strides[axis] == run * step)) run *= from[axis--];
    int64_t dealt = 1;
    for (; target >= 0 && (dealt < run || to[target] == 1); --target) {
      result[target] = dealt * step;
      dealt *= to[target];
    }
    if (dealt != run) return std::nullopt;
  }
  return result;
}

std::optional<StridedView> as_strided(const Graph& graph, NodeId id, const Strides& base_strides) {
  if (std::optional<StridedView> view = step_by_step(graph, id, base_strides)) {
    for (size_t axis = 0; axis < view->strides.size(); ++axis) {
      if (graph[id].type.shape[axis] == 1) view->strides[axis] = 0;
    }
    return view;
  }
  BodyBuilder builder;
  const Coordinates start = sweep(builder, graph[id].type.shape).at;
  Coordinates at = start;
  for (; graph[id].is_view(); id = graph[id].operands[0]) {
    at = operand_coordinates(builder, graph, graph[id], 0, at).value();
  }
  const Index address = dot(at, base_strides);
  if (!is_affine(builder.body, address)) return std::nullopt;
  StridedView view{address.offset, {}};
  for (const Index& index : start) {
    view.strides.push_back(index.terms.empty() ? 0 : address.coefficient(index.terms[0].value));
  }
  return view;
}

}  // namespace glow
