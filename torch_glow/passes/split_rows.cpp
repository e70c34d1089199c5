// From last to first, each node learns where the batch lies in what is wanted of it. A node that
// cannot pass that on to its operands is computed whole and then sliced, so a part is right
// whatever the graph does.
#include "torch_glow/passes/split_rows.h"

#include <algorithm>
#include <map>
#include <set>

#include "torch_glow/ir/builder.h"
#include "torch_glow/passes/weights.h"

namespace glow {
namespace {

constexpr int64_t kWhole = -1;

// The index along `axis` is (i * batch + row) * inner + j, for some i and some j below `inner`.
struct Cut {
  int64_t axis = kWhole, inner = 1;
  auto operator<=>(const Cut&) const = default;
};
using Cuts = std::vector<Cut>;

// The one place of `value` in `axes`: kWhole if there is none, and nothing if there are several.
std::optional<int64_t> only_place(const Axes& axes, int64_t value) {
  const auto count = std::ranges::count(axes, value);
  if (count > 1) return std::nullopt;
  return count == 0 ? kWhole : std::ranges::find(axes, value) - axes.begin();
}

// 0 unless it is an input that can have one.
int64_t batch_of(const Node& node) {
  const auto* input = node.as<op::Input>();
  const bool has_one =
      input != nullptr && input->binding == Binding::Activation && node.type.rank() > 0;
  return has_one ? node.type.shape[0] : 0;
}

class Splitter {
 public:
  Splitter(const Graph& graph, int64_t batch)
      : graph_(graph), batch_(batch), bindings_(node_bindings(graph)), wanted_(graph.size()) {
    for (const Output& output : graph.outputs) wanted_[output.node].insert(cut_of(output));
    for (const NodeId check : graph.checks)
      wanted_[condition_of(check)].insert(leading_cut(condition_of(check)));
    for (NodeId id = graph.size(); id-- > 0;) {
      if (std::ranges::any_of(wanted_[id], [&](Cut cut) { return !operand_cuts(id, cut); }))
        wanted_[id].insert(Cut{});
      for (const Cut cut : wanted_[id]) {
        const Cuts cuts = operand_cuts(id, cut).value_or(Cuts{});
        for (size_t i = 0; i < cuts.size(); ++i) wanted_[graph[id].operands[i]].insert(cuts[i]);
      }
    }
  }

  // Masks and indices are small, and each part may have them whole.
  bool rows_are_independent() const {
    if (cut_of(graph_.outputs[0]) == Cut{}) return false;
    std::vector<bool> batched(graph_.size());
    for (NodeId id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      batched[id] = batch_of(node) == batch_ ||
                    std::ranges::any_of(node.operands, [&](NodeId x) { return batched[x]; });
      if (batched[id] && is_float(node.type.dtype) && wanted_[id].contains(Cut{})) return false;
    }
    return true;
  }

  RowPart part(int64_t first, int64_t count) const {
    RowPart part{.first_more_input = input_count(graph_)};
    Builder builder;
    std::vector<std::map<Cut, Value>> values(graph_.size());
    for (NodeId id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      // The whole comes first.
      for (const Cut cut : wanted_[id]) {
        const std::optional<Cuts> cuts = operand_cuts(id, cut);
        if (!cuts) {
          values[id][cut] = rows_of(values[id].at({}), cut, first, count);
          continue;
        }
        std::vector<Value> operands;
        for (size_t i = 0; i < cuts->size(); ++i)
          operands.push_back(values[node.operands[i]].at((*cuts)[i]));
        values[id][cut] = builder.add(
            cut == Cut{} ? node.op : shortened(node, cut, first, count, part), operands);
      }
    }
    for (const NodeId check : graph_.checks)
      builder.check(values[condition_of(check)].at(leading_cut(condition_of(check))));
    for (int64_t index = 0; index < std::ssize(graph_.outputs); ++index) {
      const auto& [id, strides] = graph_.outputs[index];
      const Cut cut = cut_of(graph_.outputs[index]);
      if (cut == Cut{} && first > 0) continue;
      builder.output(values[id].at(cut), strides);
      const int64_t start = first * numel(graph_[id].type.shape) / batch_;
      part.outputs.push_back({index, start * size_of(graph_[id].type.dtype)});
    }
    part.graph = builder.finish();
    return part;
  }

 private:
  Cut leading_cut(NodeId id) const {
    const Shape& shape = graph_[id].type.shape;
    return !shape.empty() && shape[0] % batch_ == 0 ? Cut{0, shape[0] / batch_} : Cut{};
  }

  Cut cut_of(const Output& output) const {
    const Shape& shape = graph_[output.node].type.shape;
    const bool lies_by_rows = !shape.empty() && output.strides[0] == numel(shape) / shape[0];
    return lies_by_rows ? leading_cut(output.node) : Cut{};
  }

  // The tensor whose elements must all be true. Each part checks its own.
  NodeId condition_of(NodeId check) const {
    for (;; check = graph_[check].operands[0]) {
      const auto* reduce = graph_[check].as<op::Reduce>();
      const bool is_all = reduce != nullptr && reduce->combine == ScalarOp::Min;
      if (numel(graph_[check].type.shape) > 1 || !(is_all || graph_[check].is<op::Reshape>()))
        return check;
    }
  }

  Shape shortened(Shape shape, Cut cut, int64_t count) const {
    shape[cut.axis] = shape[cut.axis] / batch_ * count;
    return shape;
  }

  Op shortened(const Node& node, Cut cut, int64_t first, int64_t count, RowPart& part) const {
    Op op = node.op;
    const Shape shape = shortened(node.type.shape, cut, count);
    if (auto* reshape = std::get_if<op::Reshape>(&op)) reshape->shape = shape;
    if (auto* reindex = std::get_if<op::Reindex>(&op)) reindex->shape = shape;
    if (auto* input = std::get_if<op::Input>(&op)) {
      const int64_t offset = first * cut.inner * input->strides[cut.axis];
      const int64_t index = part.first_more_input + std::ssize(part.more_inputs);
      part.more_inputs.push_back({input->index, offset * size_of(node.type.dtype)});
      input->index = index;
      input->type.shape = shape;
    }
    return op;
  }

  Value rows_of(Value whole, Cut cut, int64_t first, int64_t count) const {
    Shape digits = whole.shape();
    digits[cut.axis] /= batch_ * cut.inner;
    digits.insert(digits.begin() + cut.axis + 1, {batch_, cut.inner});
    return reshape(slice(reshape(whole, digits), cut.axis + 1, first, count),
                   shortened(whole.shape(), cut, count));
  }

  // What the node needs of each operand for this cut of its result, if it can be computed so.
  std::optional<Cuts> operand_cuts(NodeId id, Cut cut) const {
    const Node& node = graph_[id];
    if (cut == Cut{}) return Cuts(node.operands.size());
    if (bindings_[id] != Binding::Activation) return std::nullopt;
    if (node.is<op::Input>())
      return node.type.shape[cut.axis] == batch_ * cut.inner ? std::optional(Cuts{}) : std::nullopt;
    if (node.is<op::Reshape>()) return reshaped(cut, node.type.shape, shape_of(node, 0));
    const std::optional<Axes> axes = operand_axes(node, cut.axis);
    if (!axes) return std::nullopt;
    Cuts cuts(node.operands.size());
    for (size_t i = 0; i < std::min(cuts.size(), axes->size()); ++i) {
      const int64_t axis = (*axes)[i];
      if (axis == kWhole) continue;
      const int64_t extent = shape_of(node, i)[axis];
      if (extent == node.type.shape[cut.axis]) {
        cuts[i] = {axis, cut.inner};
      } else if (extent != 1 || !node.is<op::MatMul, op::Attention>()) {
        return std::nullopt;
      }
    }
    return cuts;
  }

  std::optional<Cuts> reshaped(Cut cut, const Shape& to, const Shape& from) const {
    const int64_t stride = cut.inner * contiguous_strides(to)[cut.axis];
    const Strides strides = contiguous_strides(from);
    for (int64_t axis = 0; axis < std::ssize(from); ++axis) {
      if (stride % strides[axis] == 0 && from[axis] * strides[axis] % (stride * batch_) == 0)
        return Cuts{{axis, stride / strides[axis]}};
    }
    return std::nullopt;
  }

  // For the first operands, the axis that goes in step with one of the result's. Nothing if the
  // node mixes the elements along it.
  static std::optional<Axes> operand_axes(const Node& node, int64_t axis) {
    const Axes same(node.operands.size(), axis);
    const int64_t rows = node.type.rank() - 2;
    const auto only_if = [](bool condition, Axes axes) {
      return condition ? std::optional(std::move(axes)) : std::nullopt;
    };
    const auto visitor = Overloaded{
        [&](const op::Map&) { return only_if(true, same); },
        [&](const op::Layout&) { return only_if(true, same); },
        [&](const op::Pad& pad) {
          return only_if(pad.before[axis] + pad.after[axis] == 0, {axis});
        },
        [&](const op::Concat& concat) { return only_if(concat.axis != axis, same); },
        // A reduced axis has extent 1, and so holds no batch.
        [&](const op::Reduce&) { return only_if(true, same); },
        [&](const op::Scan& scan) { return only_if(scan.axis != axis, same); },
        [&](const op::ArgSort& sort) { return only_if(sort.axis != axis, same); },
        [&](const op::Conv&) { return only_if(axis == 0, {0}); },
        [&](const op::Attention&) { return only_if(axis < rows, same); },
        [&](const op::Recurrence&) { return only_if(axis == 1, {1, kWhole, kWhole, 0}); },
        [&](const op::MatMul&) {
          return only_if(true, {axis == rows + 1 ? kWhole : axis, axis == rows ? kWhole : axis});
        },
        [&](const op::Gather& gather) {
          const std::optional<int64_t> source = only_place(gather.axes, axis);
          Axes axes = same;
          axes[0] = source.value_or(kWhole);
          return only_if(source.has_value(), axes);
        },
        [&](const op::Scatter& scatter) {
          Axes axes(same.size(), scatter.axes[axis]);
          axes[0] = axis;
          return only_if(scatter.axes[axis] != op::kIndexed &&
                             only_place(scatter.axes, scatter.axes[axis]).has_value(),
                         axes);
        },
        [&](const op::Reindex& reindex) {
          using Term = op::Reindex::Term;
          const auto& terms = reindex.terms;
          const auto term = std::ranges::find(terms, axis, &Term::axis);
          if (term == terms.end()) return only_if(true, {});
          return only_if(term->step == 1 && reindex.start[term->source] == 0 &&
                             std::ranges::count(terms, axis, &Term::axis) == 1 &&
                             std::ranges::count(terms, term->source, &Term::source) == 1,
                         {term->source});
        },
        [&](const auto&) { return only_if(false, {}); }};
    return std::visit(visitor, node.op);
  }

  const Shape& shape_of(const Node& node, size_t operand) const {
    return graph_[node.operands[operand]].type.shape;
  }

  const Graph& graph_;
  int64_t batch_;
  std::vector<Binding> bindings_;
  std::vector<std::set<Cut>> wanted_;
};

}  // namespace

std::vector<RowPart> split_rows(const Graph& graph, int64_t count) {
  const auto is_empty = [](const Node& node) { return numel(node.type.shape) == 0; };
  if (graph.outputs.empty() || std::ranges::any_of(graph.nodes, is_empty)) return {};
  const auto first = std::ranges::find_if(graph.nodes, batch_of);
  const int64_t batch = first == graph.nodes.end() ? 0 : batch_of(*first);
  count = std::min(count, batch);
  if (count < 2) return {};
  const Splitter splitter(graph, batch);
  if (!splitter.rows_are_independent()) return {};
  std::vector<RowPart> parts;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t start = batch * i / count;
    parts.push_back(splitter.part(start, batch * (i + 1) / count - start));
  }
  return parts;
}

}  // namespace glow
