#include <algorithm>
#include <set>
#include <utility>

#include "torch_glow/ir/movement.h"
#include "torch_glow/ir/rewrite.h"
#include "torch_glow/kernels/coordinates.h"
#include "torch_glow/kernels/grouping.h"
#include "torch_glow/kernels/layouts.h"
#include "torch_glow/kernels/winograd.h"
#include "torch_glow/passes/integer_panels.h"
#include "torch_glow/passes/passes.h"
#include "torch_glow/passes/weights.h"

namespace glow {
namespace {

// With fewer channels than this, a window's row is one run of memory only if padding is stored.
constexpr int64_t kFewChannels = 8;
// BF16 pairs make each tap half as deep. Joining those taps is up to 1.4 times as fast on Zen 5.
constexpr int64_t kFewPairedChannels = 32;
// A convolution with narrow groups has code of its own for each tile that meets the padding.
constexpr int64_t kMostSkippedPadding = 6;

Axes with_last(Axes order, int64_t axis) {
  std::erase(order, axis);
  order.push_back(axis);
  return order;
}

Value held(Value x, Axes order) { return x.builder->add(op::Layout{std::move(order)}, {x}); }

Value made_even(Value x, int64_t axis) {
  Shape after(x.rank());
  after[axis] = x.extent(axis) % 2;
  return pad(x, Shape(after.size()), after, 0.0);
}

// Takes over the convolution's padding along the last axis.
Value with_rows_padded(op::Conv& conv, Value x, Value border) {
  op::Pad pad{Shape(x.rank()), Shape(x.rank())};
  pad.before.back() = std::exchange(conv.pad_before.back(), 0);
  pad.after.back() = std::exchange(conv.pad_after.back(), 0);
  return pad.before.back() + pad.after.back() > 0 ? x.builder->add(std::move(pad), {x, border}) : x;
}

class Arranger {
 public:
  Arranger(Builder& builder, const PassOptions& options)
      : builder_(builder), options_(options), layouts_(builder.graph()) {}

  // With `in_place`, the second operand of a matmul or a convolution is not packed.
  Value arrange(const Node& node, std::vector<Value> operands, bool in_place) {
    if (options_.for_gpu && (has_epilogue(node) || node.is<op::Recurrence>()))
      return arrange_plainly(node, std::move(operands));
    if (is_integer_product(node)) return arrange_integers(node.op, std::move(operands));
    if (multiplies_pairs(node, operands, options_))
      return arrange_pairs(node.op, operands[0], operands[1], in_place);
    in_place &= !is_half(operands[0].dtype());
    const int64_t last = node.type.rank() - 1;
    if (const auto* conv = node.as<op::Conv>())
      return arrange_conv(*conv, operands[0], operands[1], in_place);
    if (const auto* gradient = node.as<op::WeightGradient>())
      return arrange_gradient(*gradient, operands[0], operands[1]);
    if (node.is<op::MatMul>()) {
      const bool as_it_is = in_place && is_packable(operands[1], last - 1, last);
      const bool transposed = in_place && has_unit_stride(operands[0], last - 1);
      operands = {rows(operands[0], with_last(all_axes(last + 1), transposed ? last - 1 : last)),
                  as_it_is ? operands[1] : matrix_panels(operands[1])};
    } else if (node.is<op::Attention>()) {
      operands[0] = rows(operands[0], all_axes(last + 1));
      for (size_t i : {1, 2}) {
        if (!has_unit_stride(operands[i], last - 1))
          operands[i] = rows(operands[i], all_axes(last + 1));
      }
      if (operands.size() > 3) operands[3] = rows(operands[3], all_axes(last + 1));
    } else if (node.is<op::Recurrence>()) {
      for (size_t i : {0, 2, 3}) operands[i] = rows(operands[i], all_axes(operands[i].rank()));
      operands[1] =
          options_.bf16_pairs && operands[1].dtype() == DType::BF16
              ? slice(paired_panels(made_even(operands[1], 2), 2, 1), 2, 0, node.type.shape.back())
              : panels(cast(operands[1], node.type.dtype), {0, 1, 2}, 1);
    } else if (node.is<op::BagSum>()) {
      for (Value& operand : operands) operand = rows(operand, all_axes(operand.rank()));
    } else {
      // The zeros that an embedding's gradient starts from are as large as its table.
      if (const Value base = operands[0]; node.is<op::Scatter>() && base.node().is<op::Fill>()) {
        const op::Fill one{{base.dtype(), {}}, base.node().as<op::Fill>()->value};
        operands[0] = broadcast(held(builder_.add(one), {}), node.type.shape);
      }
      for (Value& operand : operands) {
        if (!view_of(operand)) operand = held(operand, all_axes(operand.rank()));
      }
    }
    return builder_.add(node.op, operands);
  }

 private:
  Value arrange_plainly(const Node& node, std::vector<Value> operands) {
    const std::span factors(operands.data(), node.is<op::Attention>() ? 3 : 2);
    if (std::ranges::any_of(factors, [&](Value x) { return x.dtype() != factors[0].dtype(); })) {
      for (Value& x : factors) x = cast(x, node.type.dtype);
    }
    if (node.is<op::Conv>()) {
      const Value weights = operands[1];
      Axes order = all_axes(weights.rank());
      const bool depthwise = is_depthwise(weights.shape());
      order = depthwise ? with_last(order, 0) : with_last(order, 2);
      return builder_.add(node.op, {rows(operands[0], channels_last(node.type.rank())),
                                    depthwise ? held(weights, order) : rows(weights, order)});
    }
    for (size_t i = 0; i < operands.size(); ++i) {
      Axes order = all_axes(operands[i].rank());
      if (node.is<op::MatMul>() && i == 1) {
        const auto view = view_of(operands[i]);
        if (!view || view->strides.back() != 1) std::swap(order.end()[-1], order.end()[-2]);
      }
      operands[i] = rows(operands[i], order);
    }
    return builder_.add(node.op, operands);
  }

  Value arrange_conv(op::Conv conv, Value x, Value weights, bool in_place) {
    const Shape filters = weights.shape();
    const Axes order = channels_last(x.rank());
    Axes window_first = all_axes(weights.rank());
    if (in_place && has_unit_stride(weights, 2))
      return builder_.add(std::move(conv), {rows(x, order), weights});
    if (!conv.tile.empty() && is_in_winograd_domain(filters))
      return builder_.add(std::move(conv), {rows(x, order), panels(weights, {0, 3, 4, 1, 2}, 1)});
    const bool narrow = has_narrow_groups(filters, panel_of(x));
    if (narrow ? std::max(conv.pad_before.back(), conv.pad_after.back()) > kMostSkippedPadding
               : x.extent(1) < kFewChannels && filters.back() > 1) {
      x = with_rows_padded(conv, x, builder_.fill(0.0, x.dtype()));
    }
    if (!narrow)
      return builder_.add(std::move(conv),
                          {rows(x, order), panels(weights, with_last(window_first, 2), 1)});
    std::rotate(window_first.begin(), window_first.begin() + 3, window_first.end());
    std::rotate(window_first.end() - 3, window_first.end() - 1, window_first.end());
    return builder_.add(std::move(conv), {rows(x, order), held(weights, window_first)});
  }

  Value arrange_gradient(op::WeightGradient gradient, Value x, Value result) {
    if (x.extent(1) < kFewChannels && gradient.window.back() > 1)
      x = with_rows_padded(gradient.conv, x, builder_.fill(0.0, x.dtype()));
    const Axes order = channels_last(x.rank());
    return builder_.add(std::move(gradient), {rows(x, order), rows(result, order)});
  }

  Value arrange_integers(Op op, std::vector<Value> operands) {
    Value &x = operands[0], &weights = operands[1];
    auto* conv = std::get_if<op::Conv>(&op);
    const Axes order = conv != nullptr ? channels_last(x.rank()) : all_axes(x.rank());
    Axes depth_last = with_last(all_axes(weights.rank()), conv != nullptr ? 2 : weights.rank() - 2);
    const Value filters = permute(weights, depth_last);
    const Shape shape = filters.shape();
    int64_t depth = shape.back();
    if (depth % kRunDepth == 0) {
      x = rows(x, order);
    } else {
      // A row of the window is then one deeper tap.
      if (conv != nullptr && shape[0] == 1 && conv->dilation.back() == 1) {
        x = with_rows_padded(*conv, x, operands[2]);
        depth *= shape.end()[-2];
      }
      // The caller's memory may not be read past its end.
      x = held(x, order);
    }

    const int64_t columns = conv != nullptr ? 1 : weights.rank() - 2;
    Shape matrix(shape.begin(), shape.begin() + columns + 1);
    matrix.insert(matrix.end(), {numel(shape) / numel(matrix) / depth, depth});
    Shape after(matrix.size());
    after.back() = round_up(depth, kRunDepth) - depth;
    const Value padded = pad(reshape(filters, matrix), Shape(matrix.size()), after, int64_t{0});
    Shape words = padded.shape();
    words.back() /= kWordDepth;
    words.push_back(kWordDepth);
    const Value packed = panels(reshape(padded, words), all_axes(std::ssize(words)), columns, 1);
    const Value taps = slice(reshape(packed, padded.shape()), columns + 2, 0, depth);
    weights = permute(reshape(taps, shape), inverse(depth_last));

    if (options_.bounds_runs)
      operands.push_back(
          run_bounds({&builder_, base_of(builder_.graph(), packed.id)}, panel_of(packed)));
    return builder_.add(std::move(op), operands);
  }

  Value arrange_pairs(Op op, Value x, Value weights, bool in_place) {
    auto* conv = std::get_if<op::Conv>(&op);
    const Axes order = conv != nullptr ? channels_last(x.rank()) : all_axes(x.rank());
    const int64_t depth = conv != nullptr ? 2 : weights.rank() - 2;
    if (in_place && conv == nullptr &&
        (has_unit_stride(weights, depth) || has_unit_stride(weights, depth + 1)))
      return builder_.add(std::move(op), {rows(x, order), weights});
    weights = made_even(weights, depth);
    if (conv != nullptr) x = made_even(x, 1);
    if (conv != nullptr && x.extent(1) < kFewPairedChannels && weights.shape().back() > 1)
      x = with_rows_padded(*conv, x, builder_.fill(0.0, x.dtype()));
    weights = paired_panels(weights, depth, conv != nullptr ? 1 : depth);
    if (conv == nullptr) weights = slice(weights, depth, 0, x.shape().back());
    return builder_.add(std::move(op), {rows(x, order), weights});
  }

  // Panels in which each two neighbours along the even `depth` lie innermost. `columns` is counted
  // without that axis.
  Value paired_panels(Value weights, int64_t depth, int64_t columns) const {
    const Axes depth_last = with_last(all_axes(weights.rank()), depth);
    const Value filters = permute(weights, depth_last);
    Shape words = filters.shape();
    words.back() /= 2;
    words.push_back(2);
    const Value packed = panels(reshape(filters, words), all_axes(std::ssize(words)), columns, 1);
    return permute(reshape(packed, filters.shape()), inverse(depth_last));
  }

  std::optional<StridedView> view_of(Value x) {
    const Graph& graph = builder_.graph();
    return as_strided(graph, x.id, layouts_.strides(base_of(graph, x.id)));
  }

  int64_t panel_of(Value x) const {
    return options_.panel_bytes / size_of(widened_type(x.dtype()));
  }

  bool has_unit_stride(Value x, int64_t axis) {
    const auto view = view_of(x);
    return view && view->strides[axis] == 1;
  }

  // Whether a backend copies its panels at full speed. It reads a whole one at least, which
  // may reach into the next rows.
  bool is_packable(Value x, int64_t depth, int64_t columns) {
    const auto view = view_of(x);
    const bool is_dense = view && view->strides[depth] == x.extent(columns);
    return has_unit_stride(x, depth) ||
           (has_unit_stride(x, columns) && (is_dense || x.extent(columns) >= panel_of(x)));
  }

  // `x` with a stride of 1 along the last axis of `order`.
  Value rows(Value x, const Axes& order) {
    const Shape shape = x.shape();
    x = without_repeats(x, order.back());
    const auto view = view_of(x);
    const bool in_place = view && (view->strides[order.back()] == 1 || shape[order.back()] == 1) &&
                          !builder_.graph()[base_of(builder_.graph(), x.id)].is<op::Pad>();
    return broadcast(in_place ? x : held(x, order), shape);
  }

  // Extent 1 along each axis that only repeats its elements, but for `kept`.
  static Value without_repeats(Value x, int64_t kept) {
    const auto* reindex = x.node().as<op::Reindex>();
    if (reindex == nullptr) return x;
    const std::vector<op::Reindex::Term> terms = reindex->terms;
    for (int64_t axis = 0; axis < x.rank(); ++axis) {
      if (axis != kept && std::ranges::count(terms, axis, &op::Reindex::Term::axis) == 0) {
        x = slice(x, axis, 0, 1);
      }
    }
    return x;
  }

  Value matrix_panels(Value x) {
    Axes order = all_axes(x.rank());
    std::swap(order.end()[-1], order.end()[-2]);
    return panels(x, order, x.rank() - 1);
  }

  // `x`, read through views from a copy whose axes lie in `order`, but for `axis` being cut into
  // zero-padded panels: `order` places the panels, and the position within one is innermost,
  // but for the last `inside` axes.
  Value panels(Value x, const Axes& order, int64_t axis, int64_t inside = 0) const {
    const int64_t width = panel_of(x);
    const int64_t extent = x.extent(axis);
    Shape after(x.rank());
    after[axis] = round_up(extent, width) - extent;
    const Value padded = pad(x, Shape(x.rank()), after, 0.0);

    Shape cut = padded.shape();
    cut[axis] /= width;
    cut.insert(cut.begin() + axis + 1, width);
    Axes packed_order;
    for (int64_t other : order) packed_order.push_back(other > axis ? other + 1 : other);
    packed_order.insert(packed_order.end() - inside, axis + 1);
    const Value packed = held(permute(reshape(padded, cut), packed_order), all_axes(x.rank() + 1));
    return slice(reshape(permute(packed, inverse(packed_order)), padded.shape()), axis, 0, extent);
  }

  Builder& builder_;
  const PassOptions& options_;
  Layouts layouts_;
};

Graph place_outputs(Graph graph) {
  Layouts layouts(graph);
  std::set<NodeId> taken(graph.checks.begin(), graph.checks.end());
  const auto is_given = [&](NodeId id) { return graph[id].is<op::Input, op::Constant>(); };
  for (Output& output : graph.outputs) {
    // A contiguous tensor's memory is the same in every shape.
    if (const Node& node = graph[output.node];
        node.is<op::Reshape>() &&
        same_placement(node.type.shape, output.strides, contiguous_strides(node.type.shape))) {
      const NodeId source = node.operands[0];
      const Shape& shape = graph[source].type.shape;
      if (is_anchor(graph[source]) &&
          same_placement(shape, layouts.strides(source), contiguous_strides(shape)))
        output = {source, contiguous_strides(shape)};
    }
    const TensorType type = graph[output.node].type;
    if (is_given(output.node) || !taken.insert(output.node).second ||
        !same_placement(type.shape, layouts.strides(output.node), output.strides)) {
      graph.nodes.push_back({op::Layout{order_of(output.strides)}, {output.node}, type});
      output.node = graph.size() - 1;
    }
  }
  for (NodeId& check : graph.checks) {
    if (!is_given(check)) continue;
    graph.nodes.push_back({op::Layout{}, {check}, {DType::Bool, {}}});
    check = graph.size() - 1;
  }
  return graph;
}

}  // namespace

bool is_depthwise(const Shape& weights) {
  return weights[0] > 1 && weights[1] == 1 && weights[2] == 1;
}

bool has_narrow_groups(const Shape& weights, int64_t panel) {
  const int64_t groups = weights[0], width = weights[1];
  return is_depthwise(weights) || (groups > 1 && weights[2] == width && panel / 2 % width == 0 &&
                                   groups * width % (panel / 2) == 0);
}

bool multiplies_pairs(const Node& product, const std::vector<Value>& operands,
                      const PassOptions& options) {
  if (!options.bf16_pairs || !product.is<op::MatMul, op::Conv>() ||
      operands[0].dtype() != DType::BF16 || operands[1].dtype() != DType::BF16) {
    return false;
  }
  const Shape filters = operands[1].shape();
  return product.is<op::MatMul>() || (!has_narrow_groups(filters, options.panel_bytes / 4) &&
                                      (filters[0] == 1 || filters[2] % 2 == 0));
}

Graph assign_layouts(const Graph& graph, const PassOptions& options) {
  std::optional<Arranger> arranger;
  const std::vector<Binding> bindings = node_bindings(graph);
  const Graph arranged = rewrite(
      graph,
      [&](Builder& builder, NodeId id, const std::vector<Value>& operands) -> std::optional<Value> {
        if (!is_anchor(graph[id])) return std::nullopt;
        if (!arranger) arranger.emplace(builder, options);
        return arranger->arrange(graph[id], operands,
                                 is_packed_as_it_goes(graph, bindings, graph[id]));
      });
  return place_outputs(merge_common_nodes(arranged));
}

}  // namespace glow
