#include "quantization/use_integers.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "torch_glow/ir/numbers.h"
#include "torch_glow/ir/quantized.h"
#include "torch_glow/ir/rewrite.h"
#include "torch_glow/kernels/coordinates.h"
#include "torch_glow/kernels/layouts.h"
#include "torch_glow/passes/passes.h"
#include "torch_glow/passes/weights.h"

namespace glow {
namespace {

bool is_filled_with(Value x, double number) {
  const auto* fill = x.node().as<op::Fill>();
  return fill != nullptr && fill->value == Literal::of(number, x.dtype());
}

// Whether its views prove that the value is the same along every axis but `free` ones.
bool varies_only_along(Value x, const Axes& free) {
  const Graph& graph = x.builder->graph();
  const Node& base = graph[base_of(graph, x.id)];
  if (base.is<op::Fill>() || numel(base.type.shape) == 1) return true;
  const auto view = as_strided(graph, x.id, contiguous_strides(base.type.shape));
  for (int64_t axis = 0; view && axis < x.rank(); ++axis) {
    if (view->strides[axis] != 0 && std::ranges::count(free, axis) == 0) return false;
  }
  return view.has_value();
}

bool varies_only_along(const Quantized& x, const Axes& free) {
  return varies_only_along(x.scale, free) && varies_only_along(x.zero_point, free);
}

bool is_same_number(Value a, Value b) {
  const Graph& graph = a.builder->graph();
  const Node &x = graph[base_of(graph, a.id)], &y = graph[base_of(graph, b.id)];
  if (x.is<op::Fill>() && y.is<op::Fill>())
    return x.as<op::Fill>()->value == y.as<op::Fill>()->value;
  return x == y && numel(x.type.shape) == 1;
}

// Whether each window that is folded holds an element of what was padded.
bool sees_past_padding(const op::Reindex& windows, const Axes& folded, const op::Pad& pad,
                       const Shape& source) {
  Shape first_end = windows.start, last_start = windows.start;
  for (const auto& term : windows.terms) {
    const bool inside = std::ranges::count(folded, term.axis) > 0;
    if (inside ? term.step != 1 : term.step < 0) return false;
    (inside ? first_end : last_start)[term.source] += term.step * (windows.shape[term.axis] - 1);
  }
  for (size_t axis = 0; axis < source.size(); ++axis) {
    if (first_end[axis] < pad.before[axis] || last_start[axis] >= pad.before[axis] + source[axis])
      return false;
  }
  return true;
}

class Conversion {
 public:
  Conversion(Builder& builder, FrozenInputs frozen) : builder_(builder), frozen_(frozen) {}

  std::optional<Value> convert(const Node& node, const std::vector<Value>& operands) {
    if (node.type.dtype != DType::F32 || operands.empty() || numel(node.type.shape) == 0)
      return std::nullopt;
    if (node.is<op::MatMul, op::Conv>()) return contraction(node, operands[0], operands[1]);
    if (const auto* reduce = node.as<op::Reduce>(); reduce && reduce->combine == ScalarOp::Max)
      return max_pool(*reduce, operands[0]);
    if (node.is<op::Concat>()) return joined(node, operands);
    const bool is_relu = node.is_map(ScalarOp::Max) && is_filled_with(operands[1], 0);
    const bool pads_zeros = node.is<op::Pad>() && is_filled_with(operands[1], 0);
    if (!is_relu && !pads_zeros && !node.is_view() && !node.is<op::Gather>()) return std::nullopt;

    const std::optional<Quantized> x = parts_of(operands[0]);
    if (!x) return std::nullopt;
    if (node.is_view() || node.is<op::Gather>()) {
      std::vector<Value> all = operands;
      const auto moved = [&](Value part) {
        all[0] = part;
        return builder_.add(node.op, all);
      };
      const auto parameter = [&](Value part) {
        return varies_only_along(part, {}) ? first_element(part) : moved(part);
      };
      return dequantize({moved(x->codes), parameter(x->scale), parameter(x->zero_point)});
    }
    if (!is_ordered(*x) || !holds_zero(*x)) return std::nullopt;
    const Value zero = cast(first_element(x->zero_point), x->codes.dtype());
    return with_codes(*x,
                      is_relu ? maximum(x->codes, zero) : builder_.add(node.op, {x->codes, zero}));
  }

 private:
  std::optional<Value> contraction(const Node& node, Value left, Value right) {
    const bool is_conv = node.is<op::Conv>();
    std::optional<Quantized> weights = parts_of(right);
    Axes columns = is_conv ? Axes{0, 1} : all_axes(right.rank());
    if (!is_conv) std::erase(columns, right.rank() - 2);
    if (!weights || !varies_only_along(*weights, columns)) return std::nullopt;
    const Value scales = along_results(node.op, weights->scale);

    const std::optional<Quantized> x = parts_of(left);
    if (x && varies_only_along(*x, {}) && suits_integers(node.op, right.shape()) &&
        holds_zero(*x) &&
        are_codes(along_results(node.op, weights->zero_point), weights->codes.dtype())) {
      return integer_sums(node.op, *x, *weights) * (scales * first_element(x->scale));
    }
    if (is_conv || weights->codes.dtype() != DType::I8 || !is_filled_with(weights->zero_point, 0) ||
        binding(weights->codes) == Binding::Activation) {
      return std::nullopt;
    }
    return builder_.add(node.op, {left, weights->codes}) * scales;
  }

  // Parts on one grid, as in reflected padding.
  std::optional<Value> joined(const Node& node, std::vector<Value> parts) {
    const std::optional<Quantized> first = parts_of(parts[0]);
    for (Value& part : parts) {
      const std::optional<Quantized> x = parts_of(part);
      if (!first || !x || x->codes.dtype() != first->codes.dtype() ||
          !is_same_number(x->scale, first->scale) ||
          !is_same_number(x->zero_point, first->zero_point))
        return std::nullopt;
      part = x->codes;
    }
    return first ? std::optional(with_codes(*first, builder_.add(node.op, parts))) : std::nullopt;
  }

  std::optional<Value> max_pool(const op::Reduce& reduce, Value windows) {
    if (const std::optional<Quantized> x = parts_of(windows)) {
      if (!is_ordered(*x)) return std::nullopt;
      return with_codes(*x, builder_.add(reduce, {x->codes}));
    }
    if (!windows.node().is<op::Reindex>() || !windows.operand(0).node().is<op::Pad>())
      return std::nullopt;
    const Value padded = windows.operand(0);
    const op::Reindex view = *windows.node().as<op::Reindex>();
    const op::Pad border = *padded.node().as<op::Pad>();
    const std::optional<Quantized> x = parts_of(padded.operand(0));
    if (!x || !is_filled_with(padded.operand(1), -kInfinity) ||
        !sees_past_padding(view, reduce.axes, border, x->codes.shape()) || !is_ordered(*x)) {
      return std::nullopt;
    }

    const Value codes = pad(x->codes, border.before, border.after, least_code(x->codes.dtype()));
    return with_codes(*x, builder_.add(reduce, {builder_.add(view, {codes})}));
  }

  // For parameters that are weights. A zero point that is known to be 0 is a Fill.
  std::optional<Quantized> parts_of(Value x) {
    std::optional<Quantized> parts = numel(x.shape()) > 0 ? as_dequantized(x) : std::nullopt;
    if (!parts || binding(parts->scale) == Binding::Activation ||
        binding(parts->zero_point) == Binding::Activation) {
      return std::nullopt;
    }
    const auto zero_points = known_numbers(parts->zero_point);
    if (zero_points && std::ranges::count(*zero_points, 0.0) == std::ssize(*zero_points))
      parts->zero_point = builder_.fill(int64_t{0}, DType::I32, x.shape());
    return parts;
  }

  // Other codes on the grid of `x`, which has one scale.
  static Value with_codes(const Quantized& x, Value codes) {
    return dequantize({codes, first_element(x.scale), first_element(x.zero_point)});
  }

  // Whether all codes are on one grid, in the order of the numbers.
  bool is_ordered(const Quantized& x) {
    // Bytes that the model did not round itself may well have a factor of any sign.
    const Value source{&builder_, base_of(builder_.graph(), x.codes.id)};
    if (source.node().is<op::Input>() && !known_numbers(x.scale)) return false;
    return varies_only_along(x, {}) &&
           is_within(first_element(x.scale), std::numeric_limits<float>::min(),
                     std::numeric_limits<float>::max());
  }

  // For a single zero point.
  bool holds_zero(const Quantized& x) {
    return are_codes(first_element(x.zero_point), x.codes.dtype());
  }

  bool are_codes(Value zero_points, DType dtype) {
    return is_within(zero_points, static_cast<double>(least_code(dtype)),
                     static_cast<double>(most_code(dtype)));
  }

  // What is not known now is taken to be so, and a call in which it is not is left to PyTorch.
  bool is_within(Value x, double least, double most) {
    const auto numbers = known_numbers(x);
    if (!numbers) builder_.check(ge(x, least) & le(x, most));
    return !numbers ||
           std::ranges::all_of(*numbers, [&](double n) { return n >= least && n <= most; });
  }

  // A superset of the value's elements, if it is a view of a Fill or of a frozen input.
  std::optional<std::vector<double>> known_numbers(Value x) const {
    x = {&builder_, base_of(builder_.graph(), x.id)};
    if (const auto* fill = x.node().as<op::Fill>()) {
      return std::vector{is_float(x.dtype()) ? fill->value.as_double()
                                             : static_cast<double>(fill->value.bits)};
    }
    if (x.node().is_map(ScalarOp::Cast)) {
      // Every dtype holds these, and so it does not matter how it rounds or wraps.
      auto numbers = known_numbers(x.operand(0));
      const auto stays = [](double n) { return n >= 0 && n <= 127 && n == std::floor(n); };
      const bool exact =
          numbers && x.dtype() != DType::Bool && std::ranges::all_of(*numbers, stays);
      return exact ? numbers : std::nullopt;
    }
    const auto* input = x.node().as<op::Input>();
    if (input == nullptr || input->index >= std::ssize(frozen_) ||
        input->binding != Binding::Frozen ||
        !same_placement(x.shape(), input->strides, contiguous_strides(x.shape()))) {
      return std::nullopt;
    }
    const auto read = [&]<typename T>(T) {
      const auto* first = static_cast<const T*>(frozen_[input->index]);
      return std::vector<double>(first, first + numel(x.shape()));
    };
    switch (x.dtype()) {
      case DType::U8: return read(uint8_t{});
      case DType::I8: return read(int8_t{});
      case DType::I32: return read(int32_t{});
      case DType::I64: return read(int64_t{});
      case DType::F32: return read(float{});
      default: return std::nullopt;
    }
  }

  Binding binding(Value x) {
    extend_bindings(builder_.graph(), bindings_);
    return bindings_[x.id];
  }

  Builder& builder_;
  FrozenInputs frozen_;
  std::vector<Binding> bindings_;
};

}  // namespace

Graph use_integers(const Graph& graph, FrozenInputs frozen) {
  const auto has_codes = [](const Node& node) { return is_code(node.type.dtype); };
  if (std::ranges::none_of(graph.nodes, has_codes)) return graph;
  std::optional<Conversion> conversion;
  return remove_dead_nodes(
      rewrite(graph, [&](Builder& builder, NodeId id, const std::vector<Value>& operands) {
        if (!conversion) conversion.emplace(builder, frozen);
        return conversion->convert(graph[id], operands);
      }));
}

}  // namespace glow
