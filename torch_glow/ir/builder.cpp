#include "torch_glow/ir/builder.h"

#include <algorithm>
#include <utility>

#include "torch_glow/ir/error.h"
#include "torch_glow/ir/movement.h"
#include "torch_glow/ir/pieces.h"
#include "torch_glow/ir/verifier.h"

namespace glow {
namespace {

// One term per pair of axes, in order, and none that has no effect: equal views compare equal.
void make_canonical(op::Reindex& reindex) {
  auto& terms = reindex.terms;
  const auto axes_of = [](const auto& term) { return std::pair(term.axis, term.source); };
  std::ranges::sort(terms, {}, axes_of);
  for (size_t i = 1; i < terms.size(); ++i) {
    if (axes_of(terms[i]) == axes_of(terms[i - 1]))
      terms[i].step += std::exchange(terms[i - 1].step, 0);
  }
  std::erase_if(terms,
                [&](const auto& term) { return term.step == 0 || reindex.shape[term.axis] <= 1; });
}

// For a canonical view of the same shape as its source.
bool is_identity(const op::Reindex& reindex) {
  const auto stays = [](const auto& term) { return term.axis == term.source && term.step == 1; };
  const auto is_long = [](int64_t extent) { return extent > 1; };
  return std::ranges::all_of(reindex.terms, stays) &&
         std::ssize(reindex.terms) == std::ranges::count_if(reindex.shape, is_long) &&
         std::ranges::count(reindex.start, 0) == std::ssize(reindex.start);
}

void expect_axis(Value x, int64_t axis) {
  decline_unless(axis >= 0 && axis < x.rank(), x.node().type, " has no axis ", axis);
}

std::vector<Value> values_of(std::initializer_list<Operand> operands) {
  const auto* typed = std::ranges::find_if(
      operands, [](const Operand& operand) { return std::holds_alternative<Value>(operand.held); });
  ensure(typed != operands.end(), "no operand gives the dtype");
  const Value like = std::get<Value>(typed->held);
  std::vector<Value> values;
  for (const Operand& operand : operands) {
    const auto* number = std::get_if<Scalar>(&operand.held);
    values.push_back(number ? like.builder->fill(*number, like.dtype())
                            : std::get<Value>(operand.held));
  }
  return values;
}

}  // namespace

const Node& Value::node() const { return builder->graph()[id]; }

Value Builder::add(Op op, const std::vector<Value>& operands) {
  std::vector<NodeId> ids;
  ids.reserve(operands.size());
  for (Value operand : operands) ids.push_back(operand.id);
  TensorType type = infer_type(graph_, op, ids);

  if (std::holds_alternative<op::Reshape>(op) || std::holds_alternative<op::Reindex>(op)) {
    const Node& source = graph_[ids[0]];
    if (const auto* fill = source.as<op::Fill>()) return add(op::Fill{type, fill->value});
    if (auto* reindex = std::get_if<op::Reindex>(&op)) {
      if (const auto* inner = source.as<op::Reindex>()) {
        return add(compose(*reindex, *inner), {operands[0].operand(0)});
      }
      make_canonical(*reindex);
      if (type == source.type && is_identity(*reindex)) return operands[0];
    } else if (type == source.type) {
      return operands[0];
    } else if (source.is<op::Reshape>()) {
      return add(std::move(op), {operands[0].operand(0)});
    }
  }
  graph_.nodes.push_back({std::move(op), std::move(ids), std::move(type), origin});
  return {this, graph_.size() - 1};
}

Value Builder::input(int64_t index, TensorType type, Strides strides, Binding binding) {
  return add(op::Input{index, std::move(type), std::move(strides), binding});
}

Value Builder::fill(Scalar value, DType dtype, Shape shape) {
  const DType wide = compute_type(dtype);
  return cast(add(op::Fill{{wide, std::move(shape)}, Literal::of(value, wide)}), dtype);
}

Value Builder::iota(int64_t count) { return add(op::Iota{count}); }

void Builder::check(Value condition) {
  graph_.checks.push_back(fold_all(ScalarOp::Min, condition).id);
}

void Builder::output(Value value, Strides strides) {
  graph_.outputs.push_back({value.id, std::move(strides)});
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  const Shape& shorter = a.size() < b.size() ? a : b;
  Shape shape = a.size() < b.size() ? b : a;
  auto extent = shape.end() - std::ssize(shorter);
  for (int64_t other : shorter) {
    decline_unless(other == 1 || *extent == 1 || other == *extent, "the shapes ", Listed{a},
                   " and ", Listed{b}, " do not broadcast");
    if (other != 1) *extent = other;
    ++extent;
  }
  return shape;
}

Value map(ScalarOp op, std::vector<Value> operands) {
  Shape shape;
  for (Value operand : operands) shape = broadcast_shapes(shape, operand.node().type.shape);
  for (Value& operand : operands) operand = broadcast(operand, shape);
  const DType dtype = is_comparison(op) ? DType::Bool : operands.back().dtype();
  return operands[0].builder->add(op::Map{op, dtype}, operands);
}

Value cast(Value x, DType dtype) {
  return x.dtype() == dtype ? x : x.builder->add(op::Map{ScalarOp::Cast, dtype}, {x});
}

Value apply(ScalarOp op, std::initializer_list<Operand> operands) {
  return map(op, values_of(operands));
}

Value where(Value condition, Operand a, Operand b) {
  const std::vector<Value> choices = values_of({a, b});
  return map(ScalarOp::Select, {condition, choices[0], choices[1]});
}

op::Reindex identity_reindex(const Shape& shape) {
  op::Reindex reindex{shape, Shape(shape.size()), {}};
  reindex.terms.reserve(shape.size());
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) reindex.terms.push_back({axis, axis, 1});
  return reindex;
}

Value reshape(Value x, Shape shape) { return x.builder->add(op::Reshape{std::move(shape)}, {x}); }

Value permute(Value x, const Axes& order) {
  decline_unless(std::ranges::is_permutation(order, all_axes(x.rank())), Listed{order},
                 " is no order of the axes of ", x.node().type);
  op::Reindex reindex = identity_reindex(x.shape());
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    reindex.shape[axis] = x.extent(order[axis]);
    reindex.terms[axis].source = order[axis];
  }
  return x.builder->add(std::move(reindex), {x});
}

Value transpose(Value x, int64_t a, int64_t b) {
  expect_axis(x, a);
  expect_axis(x, b);
  Axes order = all_axes(x.rank());
  std::swap(order[a], order[b]);
  return permute(x, order);
}

Value broadcast(Value x, const Shape& shape) {
  if (x.node().type.shape == shape) return x;
  decline_unless(broadcast_shapes(x.shape(), shape) == shape, x.node().type,
                 " does not broadcast to ", Listed{shape});
  op::Reindex reindex{shape, Shape(x.rank()), {}};
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (x.extent(axis) != 1)
      reindex.terms.push_back({axis + std::ssize(shape) - x.rank(), axis, 1});
  }
  return x.builder->add(std::move(reindex), {x});
}

Value slice(Value x, int64_t axis, int64_t start, int64_t count, int64_t step) {
  expect_axis(x, axis);
  op::Reindex reindex = identity_reindex(x.shape());
  reindex.shape[axis] = count;
  reindex.start[axis] = start;
  reindex.terms[axis].step = count > 1 ? step : 1;
  return x.builder->add(std::move(reindex), {x});
}

Value windows(Value x, int64_t axis, int64_t count, int64_t stride, int64_t size,
              int64_t dilation) {
  expect_axis(x, axis);
  op::Reindex reindex = identity_reindex(x.shape());
  reindex.shape[axis] = count;
  reindex.terms[axis].step = stride;
  reindex.shape.push_back(size);
  reindex.terms.push_back({x.rank(), axis, dilation});
  return x.builder->add(std::move(reindex), {x});
}

Value pad(Value x, Shape before, Shape after, Scalar border) {
  const Shape none(x.rank());
  if (before == none && after == none) return x;
  return x.builder->add(op::Pad{std::move(before), std::move(after)},
                        {x, x.builder->fill(border, x.dtype())});
}

Value concat(const std::vector<Value>& parts, int64_t axis) {
  decline_unless(!parts.empty(), "there is nothing to concatenate");
  expect_axis(parts[0], axis);
  return parts.size() == 1 ? parts[0] : parts[0].builder->add(op::Concat{axis}, parts);
}

Value reduce(ScalarOp combine, Value x, Axes axes) {
  std::ranges::sort(axes);
  return axes.empty() ? x : x.builder->add(op::Reduce{combine, std::move(axes)}, {x});
}

Value matmul(Value a, Value b) {
  decline_unless(a.rank() >= 2 && b.rank() >= 2, "matmul expects matrices, but got ", a.node().type,
                 " and ", b.node().type);
  if (a.rank() > 2 && b.rank() == 2) {
    // One tall product reads the weights once.
    Shape shape = a.shape();
    const int64_t depth = std::exchange(shape.back(), 1);
    const Value product = matmul(reshape(a, {numel(shape), depth}), b);
    shape.back() = b.extent(1);
    return reshape(product, shape);
  }
  const int64_t rank = std::max(a.rank(), b.rank());
  return a.builder->add(op::MatMul{}, {with_rank(a, rank), with_rank(b, rank)});
}

}  // namespace glow
