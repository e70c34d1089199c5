// Builds graphs. Every function infers its result's type, and throws Unsupported for operands that
// do not fit. Axes count from 0, and nothing here promotes dtypes.
#pragma once

#include <concepts>
#include <optional>
#include <vector>

#include "torch_glow/ir/graph.h"

namespace glow {

class Builder;

// A node of a graph under construction. References from it last as long as the builder grows no
// further, so the accessors return copies.
struct Value {
  Builder* builder = nullptr;
  NodeId id = -1;

  const Node& node() const;
  DType dtype() const { return node().type.dtype; }
  Shape shape() const { return node().type.shape; }
  int64_t rank() const { return node().type.rank(); }
  int64_t extent(int64_t axis) const { return node().type.shape.at(axis); }
  Value operand(size_t i) const { return {builder, node().operands.at(i)}; }
  bool operator==(const Value&) const = default;
};

class Builder {
 public:
  Builder() = default;
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  // Appends a node. A view that changes nothing is skipped, and views of one kind are merged.
  Value add(Op op, const std::vector<Value>& operands = {});

  Value input(int64_t index, TensorType type, Strides strides,
              Binding binding = Binding::Activation);
  Value fill(Scalar value, DType dtype, Shape shape = {});
  Value iota(int64_t count);
  // `elements` are in row-major order, and as wide as the dtype.
  template <typename T>
  Value constant(TensorType type, const std::vector<T>& elements) {
    const auto bytes = std::as_bytes(std::span(elements));
    return add(op::Constant{std::move(type), {bytes.begin(), bytes.end()}});
  }

  // Makes a run fail unless every element of the Bool `condition` is true.
  void check(Value condition);
  void output(Value value, Strides strides);

  const Graph& graph() const { return graph_; }
  Graph finish() { return std::move(graph_); }

  Origin origin = kNoOrigin;  // Of the nodes that are added from now on.

 private:
  Graph graph_;
};

// ---- Pointwise. Operands broadcast as in NumPy.

Shape broadcast_shapes(const Shape& a, const Shape& b);
Value map(ScalarOp op, std::vector<Value> operands);
Value cast(Value x, DType dtype);

// An operand that may be written as a C++ number, which takes the other operands' dtype.
struct Operand {
  std::variant<Value, Scalar> held;

  Operand(Value value) : held(value) {}
  Operand(Scalar value) : held(value) {}
  Operand(std::floating_point auto value) : held(Scalar(static_cast<double>(value))) {}
  Operand(std::integral auto value) : held(Scalar(static_cast<int64_t>(value))) {}
};

// At least one operand is a Value.
Value apply(ScalarOp op, std::initializer_list<Operand> operands);
inline Value apply(ScalarOp op, Value x) { return map(op, {x}); }
inline Value operator-(Value x) { return apply(ScalarOp::Neg, x); }
inline Value operator~(Value x) { return apply(ScalarOp::Not, x); }
inline Value operator+(Operand a, Operand b) { return apply(ScalarOp::Add, {a, b}); }
inline Value operator-(Operand a, Operand b) { return apply(ScalarOp::Sub, {a, b}); }
inline Value operator*(Operand a, Operand b) { return apply(ScalarOp::Mul, {a, b}); }
inline Value operator/(Operand a, Operand b) { return apply(ScalarOp::Div, {a, b}); }
inline Value operator&(Value a, Value b) { return apply(ScalarOp::And, {a, b}); }
inline Value operator|(Value a, Value b) { return apply(ScalarOp::Or, {a, b}); }
inline Value eq(Operand a, Operand b) { return apply(ScalarOp::Eq, {a, b}); }
inline Value ne(Operand a, Operand b) { return apply(ScalarOp::Ne, {a, b}); }
inline Value lt(Operand a, Operand b) { return apply(ScalarOp::Lt, {a, b}); }
inline Value le(Operand a, Operand b) { return apply(ScalarOp::Le, {a, b}); }
inline Value gt(Operand a, Operand b) { return lt(b, a); }
inline Value ge(Operand a, Operand b) { return le(b, a); }
inline Value minimum(Operand a, Operand b) { return apply(ScalarOp::Min, {a, b}); }
inline Value maximum(Operand a, Operand b) { return apply(ScalarOp::Max, {a, b}); }
inline Value mul_add(Operand a, Operand b, Operand c) { return apply(ScalarOp::MulAdd, {a, b, c}); }
// At least one of `a` and `b` is a Value.
Value where(Value condition, Operand a, Operand b);

// ---- Movement.

// The Reindex that changes nothing, to be edited.
op::Reindex identity_reindex(const Shape& shape);
Value reshape(Value x, Shape shape);
// Axis i of the result is axis order[i] of `x`.
Value permute(Value x, const Axes& order);
Value transpose(Value x, int64_t a, int64_t b);
Value broadcast(Value x, const Shape& shape);
// `count` elements from `start`; `step` may be negative.
Value slice(Value x, int64_t axis, int64_t start, int64_t count, int64_t step = 1);
// `count` windows, `stride` apart, along `axis`; a new last axis runs through each window.
Value windows(Value x, int64_t axis, int64_t count, int64_t stride, int64_t size,
              int64_t dilation = 1);
Value pad(Value x, Shape before, Shape after, Scalar border);
Value concat(const std::vector<Value>& parts, int64_t axis);

// ---- Reductions and contractions.

// The axes, in any order, stay with extent 1.
Value reduce(ScalarOp combine, Value x, Axes axes);
// Operands of rank 2 or more, whose batch axes broadcast.
Value matmul(Value a, Value b);

}  // namespace glow
