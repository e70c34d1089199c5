// From last to first, each node learns which box of its elements is read, and widens that to a box
// that it can compute on its own. Then the graph is built again from those boxes.
#include <algorithm>
#include <optional>
#include <utility>

#include "torch_glow/ir/builder.h"
#include "torch_glow/passes/passes.h"
#include "torch_glow/passes/weights.h"

namespace glow {
namespace {

struct Span {
  int64_t start = 0, count = 1, step = 1;  // The step of a single element is 1.

  int64_t last() const { return start + (count - 1) * step; }
  bool operator==(const Span&) const = default;
};
using Box = std::vector<Span>;

Box whole(const Shape& shape) {
  Box box;
  for (int64_t extent : shape) box.push_back({0, extent});
  return box;
}

Shape shape_of(const Box& box) {
  Shape shape;
  for (const Span& span : box) shape.push_back(span.count);
  return shape;
}

// The row-major positions of a box, if they are evenly spaced.
std::optional<Span> flattened(const Box& box, const Shape& shape) {
  Span flat;
  int64_t stride = 1;
  for (size_t axis = box.size(); axis-- > 0; stride *= shape[axis]) {
    const Span& span = box[axis];
    flat.start += span.start * stride;
    if (span.count == 1) continue;
    if (flat.count == 1) flat.step = span.step * stride;
    if (span.step * stride != flat.count * flat.step) return std::nullopt;
    flat.count *= span.count;
  }
  return flat;
}

std::optional<Box> unflattened(Span flat, const Shape& shape) {
  Box box(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; flat.start /= shape[axis]) {
    const int64_t extent = shape[axis], start = flat.start % extent;
    if (start + (flat.count - 1) * flat.step < extent) {
      box[axis] = {start, flat.count, flat.step};
      flat = {flat.start};
    } else if (flat.step % extent == 0) {
      box[axis] = {start};
      flat.step /= extent;
    } else if (flat.step == 1 && start == 0 && flat.count % extent == 0) {
      box[axis] = {0, extent};
      flat.count /= extent;
    } else {
      return std::nullopt;
    }
  }
  return box;
}

// A reshape regroups runs of axes, each on its own.
Box reshaped_source(Box& box, const Shape& to, const Shape& from) {
  Box source;
  for (auto i = to.begin(), j = from.begin(); i != to.end() || j != from.end();) {
    const auto first = i - to.begin();
    Shape made, taken;
    do {
      const bool makes = j == from.end() || (i != to.end() && numel(made) <= numel(taken));
      (makes ? made : taken).push_back(makes ? *i++ : *j++);
    } while (numel(made) != numel(taken));
    const auto flat = flattened({box.begin() + first, box.begin() + (i - to.begin())}, made);
    std::optional<Box> run = flat ? unflattened(*flat, taken) : std::nullopt;
    if (!run) {
      std::ranges::copy(whole(made), box.begin() + first);
      run = whole(taken);
    }
    source.insert(source.end(), run->begin(), run->end());
  }
  return source;
}

// Returns what the box reads of the source, and leaves `reindex` reading it from there.
Box reindexed_source(op::Reindex& reindex, const Box& box, const Shape& from) {
  reindex.shape = shape_of(box);
  for (auto& term : reindex.terms) {
    reindex.start[term.source] += term.step * box[term.axis].start;
    term.step *= box[term.axis].step;
  }
  std::erase_if(reindex.terms, [&](const auto& term) { return box[term.axis].count == 1; });
  Box source = whole(from);
  for (int64_t axis = 0; axis < std::ssize(from); ++axis) {
    const auto count = std::ranges::count(reindex.terms, axis, &op::Reindex::Term::source);
    const auto term = std::ranges::find(reindex.terms, axis, &op::Reindex::Term::source);
    if (count > 1 || (count == 1 && term->step <= 0)) continue;
    source[axis] = {std::exchange(reindex.start[axis], 0)};
    if (count == 1)
      source[axis] = {source[axis].start, box[term->axis].count, std::exchange(term->step, 1)};
  }
  return source;
}

// How to compute one box of a node.
struct Recipe {
  Box box;
  std::optional<Op> op;  // If it is not the node's own.
  std::vector<Box> operands;
};

Recipe recipe_for(const Graph& graph, const Node& node, Box box) {
  Recipe recipe;
  for (NodeId operand : node.operands) recipe.operands.push_back(whole(graph[operand].type.shape));
  const Box all = whole(node.type.shape);
  const int64_t rows = node.type.rank() - 2;
  // An operand of extent 1 broadcasts.
  const auto follow = [&](size_t operand, int64_t axis) {
    if (recipe.operands[operand][axis].count > 1) recipe.operands[operand][axis] = box[axis];
  };
  const auto* attention = node.as<op::Attention>();

  if (const auto* reindex = node.as<op::Reindex>()) {
    op::Reindex copy = *reindex;
    recipe.operands[0] = reindexed_source(copy, box, graph[node.operands[0]].type.shape);
    recipe.op = std::move(copy);
  } else if (node.is<op::Map, op::Layout>()) {
    std::ranges::fill(recipe.operands, box);
  } else if (node.is<op::Reshape>() && box != all) {
    recipe.operands[0] = reshaped_source(box, node.type.shape, graph[node.operands[0]].type.shape);
    recipe.op = op::Reshape{shape_of(box)};
  } else if (node.is<op::Reduce>()) {
    for (int64_t axis = 0; axis < node.type.rank(); ++axis) {
      if (all[axis].count > 1) follow(0, axis);
    }
  } else if (node.is<op::MatMul>() || (attention != nullptr && !attention->causal)) {
    // Only rows: a part of the weights would have to be packed again.
    const Span read = box[rows];
    box = all;
    box[rows] = read;
    follow(0, rows);
    if (node.operands.size() > 3) follow(3, rows);
  } else {
    box = all;
  }
  recipe.box = std::move(box);
  return recipe;
}

Value part_of(Value x, const Box& held, const Box& wanted) {
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const Span &has = held[axis], &span = wanted[axis];
    // What is held is either what is wanted, or has no gaps.
    if (has != span) x = slice(x, axis, span.start - has.start, span.count, span.step);
  }
  return x;
}

}  // namespace

Graph crop_unread(const Graph& graph, const PassOptions&) {
  const std::vector<Binding> bindings = node_bindings(graph);
  std::vector<std::optional<Box>> read(graph.size());
  for (const Output& output : graph.outputs)
    read[output.node] = whole(graph[output.node].type.shape);
  for (NodeId check : graph.checks) read[check] = Box{};

  std::vector<Recipe> recipes(graph.size());
  bool saves_products = false;
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    if (!read[id]) continue;
    const bool crops = bindings[id] == Binding::Activation;
    const Recipe& recipe = recipes[id] =
        recipe_for(graph, node, crops ? *read[id] : whole(node.type.shape));
    saves_products |= node.is<op::MatMul>() && shape_of(recipe.box) != node.type.shape;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      std::optional<Box>& known = read[node.operands[i]];
      if (!known) known = recipe.operands[i];
      for (size_t axis = 0; Span& span : *known) {
        const Span& more = recipe.operands[i][axis++];
        const int64_t start = std::min(span.start, more.start);
        if (span != more) span = {start, std::max(span.last(), more.last()) - start + 1};
      }
    }
  }
  // Loops compute only what is read of them anyway.
  if (!saves_products) return graph;

  Builder builder;
  std::vector<Value> values(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (!read[id]) continue;
    builder.origin = graph[id].origin;
    const Recipe& recipe = recipes[id];
    std::vector<Value> operands;
    for (size_t i = 0; NodeId operand : graph[id].operands)
      operands.push_back(part_of(values[operand], recipes[operand].box, recipe.operands[i++]));
    values[id] = builder.add(recipe.op ? *recipe.op : graph[id].op, operands);
  }
  for (NodeId check : graph.checks) builder.check(values[check]);
  for (const Output& output : graph.outputs) builder.output(values[output.node], output.strides);
  return builder.finish();
}

}  // namespace glow
