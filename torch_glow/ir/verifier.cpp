#include "torch_glow/ir/verifier.h"

#include <algorithm>
#include <functional>

#include "torch_glow/ir/error.h"
#include "torch_glow/ir/printer.h"

namespace glow {
namespace {

bool accepts(Domain domain, DType dtype) {
  switch (domain) {
    case Domain::Any: return true;
    case Domain::Ordered: return !is_half(dtype);
    case Domain::Number: return !is_half(dtype) && dtype != DType::Bool;
    case Domain::Float: return is_float(dtype) && !is_half(dtype);
    case Domain::Integer: return is_integer(dtype);
    case Domain::Bits: return !is_float(dtype);
  }
  return false;
}

bool within(int64_t value, int64_t count) { return value >= 0 && value < count; }

class Inference {
 public:
  Inference(const Graph& graph, const Op& op, std::span<const NodeId> operands)
      : graph_(graph), op_(op), operands_(operands) {}

  TensorType operator()(const op::Input& input) const {
    expect(count() == 0 && input.strides.size() == input.type.shape.size(), "a stride per axis");
    return input.type;
  }

  TensorType operator()(const op::Constant& constant) const {
    expect(count() == 0 && std::ssize(constant.bytes) == constant.type.bytes(), "every element");
    return constant.type;
  }

  TensorType operator()(const op::Fill& fill) const {
    expect(count() == 0 && !is_half(fill.type.dtype), "a compute type");
    return fill.type;
  }

  TensorType operator()(const op::Iota& iota) const { return {DType::I64, {iota.count}}; }

  TensorType operator()(const op::Map& map) const {
    expect(count() == info(map.op).arity, "another number of operands");
    const TensorType& last = in(count() - 1);
    for (int64_t i = 0; i < count(); ++i) {
      const DType wanted = map.op == ScalarOp::Select && i == 0 ? DType::Bool : last.dtype;
      expect(in(i).shape == last.shape && in(i).dtype == wanted, "operands of one type");
    }
    expect(accepts(info(map.op).domain, last.dtype), "another dtype");
    if (map.op == ScalarOp::Bitcast) {
      expect(size_of(map.dtype) == size_of(last.dtype), "types of one size");
    } else if (map.op != ScalarOp::Cast) {
      expect(map.dtype == (is_comparison(map.op) ? DType::Bool : last.dtype), "another result");
    }
    return {map.dtype, last.shape};
  }

  TensorType operator()(const op::Reshape& reshape) const {
    expect(numel(reshape.shape) == numel(only().shape), "as many elements as before");
    return {only().dtype, reshape.shape};
  }

  TensorType operator()(const op::Reindex& reindex) const {
    expect(std::ssize(reindex.start) == only().rank(), "a start per axis");
    for (const auto& term : reindex.terms) {
      expect(within(term.axis, std::ssize(reindex.shape)) && within(term.source, only().rank()),
             "axes");
    }
    const bool is_empty = numel(reindex.shape) <= 0;
    for (int64_t source = 0; source < only().rank() && !is_empty; ++source) {
      int64_t low = reindex.start[source], high = low;
      for (const auto& term : reindex.terms) {
        if (term.source != source) continue;
        (term.step < 0 ? low : high) += term.step * (reindex.shape[term.axis] - 1);
      }
      expect(low >= 0 && high < only().shape[source], "indices within the source");
    }
    return {only().dtype, reindex.shape};
  }

  TensorType operator()(const op::Pad& pad) const {
    expect(count() == 2 && in(1) == TensorType{in(0).dtype, {}}, "a 0-dim border value");
    TensorType type = in(0);
    expect(std::ssize(pad.before) == type.rank() && std::ssize(pad.after) == type.rank(),
           "amounts for each axis");
    for (int64_t axis = 0; axis < type.rank(); ++axis) {
      expect(pad.before[axis] >= 0 && pad.after[axis] >= 0, "no negative amount");
      type.shape[axis] += pad.before[axis] + pad.after[axis];
    }
    return type;
  }

  TensorType operator()(const op::Concat& concat) const {
    TensorType type = in(0);
    expect(within(concat.axis, type.rank()), "an axis in range");
    for (int64_t i = 1; i < count(); ++i) {
      TensorType part = in(i);
      expect(part.rank() == type.rank(), "operands of one rank");
      type.shape[concat.axis] = part.shape[concat.axis] += type.shape[concat.axis];
      expect(part == type, "operands that differ along one axis only");
    }
    return type;
  }

  TensorType operator()(const op::Gather& gather) const {
    expect_addresses(gather.axes, 1, in(1).shape);
    return {in(0).dtype, in(1).shape};
  }

  TensorType operator()(const op::Scatter& scatter) const {
    expect(in(1).dtype == in(0).dtype, "updates of the base's dtype");
    expect_addresses(scatter.axes, 2, in(1).shape);
    if (scatter.combine) expect_fold(*scatter.combine, compute_type(in(0).dtype));
    return in(0);
  }

  TensorType operator()(const op::Reduce& reduce) const {
    TensorType type = only();
    expect_fold(reduce.combine, type.dtype);
    expect(std::ranges::adjacent_find(reduce.axes, std::greater_equal<>()) == reduce.axes.end(),
           "each axis once");
    for (int64_t axis : reduce.axes) {
      expect(within(axis, type.rank()), "axes in range");
      type.shape[axis] = 1;
    }
    return type;
  }

  TensorType operator()(const op::Scan& scan) const {
    const DType dtype = scan.dtype.value_or(only().dtype);
    expect_fold(scan.combine, compute_type(dtype));
    expect(within(scan.axis, only().rank()), "an axis in range");
    const bool is_extreme = scan.combine == ScalarOp::Min || scan.combine == ScalarOp::Max;
    expect(!scan.positions || (is_extreme && !scan.dtype), "I64 positions of extremes");
    return {scan.positions ? DType::I64 : dtype, only().shape};
  }

  TensorType operator()(const op::ArgSort& sort) const {
    Shape shape = only().shape;
    expect(!is_half(only().dtype), "a compute type");
    expect(within(sort.axis, only().rank()) && within(sort.count, shape[sort.axis] + 1),
           "an axis and a count in range");
    shape[sort.axis] = sort.count;
    return {DType::I64, shape};
  }

  TensorType operator()(const op::BagSum& sum) const {
    expect(count() == 3 || count() == 4, "three or four operands");
    const bool is_plain = is_float(in(0).dtype);
    const DType sums = widened_type(in(0).dtype);
    expect((is_plain || in(0).dtype == DType::U8) && in(0).rank() == 2 && in(0).shape[0] > 0,
           "a table of bytes or floats");
    const int64_t width = is_plain ? in(0).shape[1] : sum.width(in(0).shape[1]);
    expect(width > 0, "a table with columns");
    for (const int64_t i : {1, 2})
      expect(in(i).dtype == DType::I64 && in(i).rank() == 1 && in(i).shape[0] > 0,
             "vectors of I64");
    expect(count() == 3 || in(3) == TensorType{sums, in(1).shape}, "a weight for each place");
    expect(compute_type(sum.dtype) == sums, "a result that suits the table");
    return {sum.dtype, {in(2).shape[0], width}};
  }

  TensorType operator()(const op::MatMul&) const {
    expect(count() == 2 + has_bounds(2), "two operands");
    TensorType type = batched(2);
    expect(from_end(0, 1) == from_end(1, 2), "matching inner extents");
    type.shape.insert(type.shape.end(), {from_end(0, 2), from_end(1, 1)});
    return type;
  }

  TensorType operator()(const op::Conv& conv) const {
    const Shape& w = in(1).shape;
    const bool has_border = in(0).dtype == DType::U8;
    expect(!has_border || in(2) == TensorType{DType::U8, {}}, "a code to pad with");
    expect(count() == (has_border ? 3 + has_bounds(3) : 2) && w.size() > 3, "an input and weights");
    const Shape window = conv.tile.empty() ? Shape(w.begin() + 3, w.end()) : Shape(w.size() - 3, 3);
    Shape shape = slid(conv, window);
    expect(shape[1] == w[0] * w[2], "as many channels as the weights have");
    shape[1] = w[0] * w[1];
    return {sum_type(), shape};
  }

  TensorType operator()(const op::WeightGradient& gradient) const {
    expect(count() == 2 && in(0).dtype == in(1).dtype && accepts(Domain::Float, in(0).dtype),
           "two f32 or two f64 operands");
    const Shape most = slid(gradient.conv, gradient.window), &result = in(1).shape;
    const int64_t groups = gradient.groups;
    expect(result.size() == most.size() && result[0] == most[0] &&
               std::equal(result.begin() + 2, result.end(), most.begin() + 2, std::less_equal()),
           "a gradient within the convolution's result");
    expect(groups > 0 && most[1] % groups == 0 && result[1] % groups == 0, "whole groups");
    Shape shape{groups, result[1] / groups, most[1] / groups};
    shape.insert(shape.end(), gradient.window.begin(), gradient.window.end());
    return {in(0).dtype, shape};
  }

  TensorType operator()(const op::Attention&) const {
    expect(count() == 3 || count() == 4, "a query, a key, a value and at most one mask");
    TensorType type = batched(count());
    expect(std::equal(type.shape.begin(), type.shape.end(), in(0).shape.begin()),
           "a query with the whole batch");
    expect(from_end(0, 1) == from_end(1, 1) && from_end(1, 2) == from_end(2, 2),
           "keys that match the query and the values");
    expect(count() == 3 || (in(3).dtype == type.dtype && from_end(3, 1) == from_end(1, 2) &&
                            (from_end(3, 2) == 1 || from_end(3, 2) == from_end(0, 2))),
           "a mask of the scores' type");
    type.shape.insert(type.shape.end(), {from_end(0, 2), from_end(2, 1)});
    return type;
  }

  TensorType operator()(const op::Recurrence& recurrence) const {
    expect(count() == 4 && in(0).rank() == 4, "gates, weights, a bias and a state");
    const DType dtype = sum_type();
    const int64_t gates = gate_count(recurrence.cell), states = state_count(recurrence.cell);
    const int64_t steps = in(0).shape[0], batch = in(0).shape[1], width = in(0).shape[3];
    const DType weights = dtype == DType::F32 && in(1).dtype == DType::BF16 ? DType::BF16 : dtype;
    expect(in(0) == TensorType{dtype, {steps, batch, gates, width}} &&
               in(1) == TensorType{weights, {gates, width, width}} &&
               in(2) == TensorType{dtype, {gates, width}} &&
               in(3) == TensorType{dtype, {batch, states, width}},
           "operands of one width");
    return {dtype, {steps, batch, states, width}};
  }

  TensorType operator()(const op::Layout& layout) const {
    expect(std::ranges::is_permutation(layout.order, all_axes(only().rank())), "each axis once");
    return only();
  }

 private:
  int64_t count() const { return std::ssize(operands_); }

  const TensorType& in(int64_t i) const {
    expect(i < count(), "more operands");
    return graph_[operands_[i]].type;
  }

  const TensorType& only() const {
    expect(count() == 1, "one operand");
    return in(0);
  }

  int64_t from_end(int64_t operand, int64_t distance) const {
    return in(operand).shape.end()[-distance];
  }

  void expect(bool condition, const char* wanted) const {
    if (!condition) refuse(wanted);
  }

  [[noreturn]] void refuse(const char* wanted) const {
    std::string types;
    for (NodeId id : operands_) types += text(types.empty() ? "" : ", ", graph_[id].type);
    decline(to_string(op_), " expects ", wanted, ", but got (", types, ")");
  }

  void expect_fold(ScalarOp combine, DType dtype) const {
    using enum ScalarOp;
    expect(combine == Add || combine == Mul || combine == Min || combine == Max, "a fold");
    expect(accepts(info(combine).domain, dtype), "another dtype");
  }

  void expect_addresses(const Axes& axes, int64_t first_index, const Shape& shape) const {
    expect(std::ssize(axes) == in(0).rank() &&
               std::ranges::count(axes, op::kIndexed) == count() - first_index,
           "an index operand per indexed axis");
    for (int64_t i = first_index; i < count(); ++i) {
      expect(in(i) == TensorType{DType::I64, shape}, "i64 indices of one shape");
    }
    for (size_t i = 0; i < axes.size(); ++i) {
      expect(axes[i] == op::kIndexed
                 ? in(0).shape[i] > 0 || numel(shape) == 0
                 : within(axes[i], std::ssize(shape)) && shape[axes[i]] <= in(0).shape[i],
             "indices within the source");
    }
  }

  // The first operand's shape, with the window's positions in place of its spatial extents.
  Shape slid(const op::Conv& conv, const Shape& window) const {
    Shape shape = in(0).shape;
    const size_t spatial = window.size();
    expect(spatial > 0 && shape.size() == spatial + 2 && conv.stride.size() == spatial &&
               conv.dilation.size() == spatial && conv.pad_before.size() == spatial &&
               conv.pad_after.size() == spatial,
           "one number of spatial axes");
    for (size_t i = 0; i < spatial; ++i) {
      expect(conv.stride[i] > 0 && conv.dilation[i] > 0 && window[i] > 0 &&
                 conv.pad_before[i] >= 0 && conv.pad_after[i] >= 0,
             "positive strides, dilations and windows, and no negative padding");
      const int64_t room = shape[i + 2] + conv.pad_before[i] + conv.pad_after[i] -
                           conv.dilation[i] * (window[i] - 1) - 1;
      expect(room >= 0, "a window no larger than the padded input");
      shape[i + 2] = room / conv.stride[i] + 1;
    }
    return shape;
  }

  // `assign_layouts` gives an integer product its `run_bounds`.
  int64_t has_bounds(int64_t position) const {
    return in(0).dtype == DType::U8 && count() > position ? 1 : 0;
  }

  DType sum_type() const {
    const DType dtype = compute_type(in(0).dtype);
    if (in(1).dtype == DType::I8 && !std::holds_alternative<op::Attention>(op_)) {
      expect(dtype == DType::U8 || dtype == DType::F32, "u8 or f32 beside i8");
      return dtype == DType::U8 ? DType::I32 : dtype;
    }
    for (int64_t i = 0; i < count(); ++i) {
      expect(is_float(dtype) && compute_type(in(i).dtype) == dtype, "floats of one type");
    }
    return dtype;
  }

  // The sum type and the broadcast of all but the operands' last two axes.
  TensorType batched(int64_t operands) const {
    expect(in(0).rank() >= 2, "matrices");
    Shape batch(in(0).rank() - 2, 1);
    for (int64_t i = 0; i < operands; ++i) {
      expect(in(i).rank() == in(0).rank(), "operands of one rank");
      for (size_t axis = 0; axis < batch.size(); ++axis) {
        const int64_t extent = in(i).shape[axis];
        expect(extent == 1 || batch[axis] == 1 || batch[axis] == extent, "batches that broadcast");
        if (extent != 1) batch[axis] = extent;
      }
    }
    return {sum_type(), batch};
  }

  const Graph& graph_;
  const Op& op_;
  std::span<const NodeId> operands_;
};

}  // namespace

TensorType infer_type(const Graph& graph, const Op& op, std::span<const NodeId> operands) {
  TensorType type = std::visit(Inference(graph, op, operands), op);
  int64_t bytes = size_of(type.dtype);
  for (int64_t extent : type.shape) {
    decline_unless(extent >= 0, "a negative extent in ", type);
    decline_unless(!__builtin_mul_overflow(bytes, std::max<int64_t>(extent, 1), &bytes), type,
                   " is too large to address");
  }
  return type;
}

void verify(const Graph& graph) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    for (NodeId operand : node.operands) {
      ensure(within(operand, id), "%", id, " uses %", operand, ", which is not before it");
    }
    try {
      const TensorType type = infer_type(graph, node.op, node.operands);
      ensure(type == node.type, "%", id, " is marked ", node.type, " but is ", type);
    } catch (const Unsupported& error) {
      fail("%", id, ": ", error.what());
    }
  }
  for (const Output& output : graph.outputs) {
    ensure(within(output.node, graph.size()) &&
               output.strides.size() == graph[output.node].type.shape.size(),
           "output %", output.node, " is missing or lacks a stride per axis");
  }
  for (NodeId check : graph.checks) {
    ensure(within(check, graph.size()) && graph[check].type == TensorType{DType::Bool, {}},
           "check %", check, " is not a 0-dim bool");
  }
}

}  // namespace glow
