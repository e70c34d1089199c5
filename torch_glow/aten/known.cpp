#include "torch_glow/aten/known.h"

#include <cmath>

#include "torch_glow/ir/error.h"

namespace glow::aten {
namespace {

using Known = std::optional<Scalar>;

template <typename T>
Known order(ScalarOp op, T a, T b) {
  switch (op) {
    case ScalarOp::Eq: return a == b;
    case ScalarOp::Ne: return a != b;
    case ScalarOp::Lt: return a < b;
    case ScalarOp::Le: return a <= b;
    case ScalarOp::Min: return a < b || std::isnan(a) ? a : b;
    case ScalarOp::Max: return a > b || std::isnan(a) ? a : b;
    default: return std::nullopt;
  }
}

Known on_integers(ScalarOp op, int64_t a, int64_t b) {
  const auto x = static_cast<uint64_t>(a), y = static_cast<uint64_t>(b);
  switch (op) {
    case ScalarOp::Neg: return static_cast<int64_t>(-x);
    case ScalarOp::Abs: return static_cast<int64_t>(a < 0 ? -x : x);
    case ScalarOp::Not: return ~a;
    case ScalarOp::Add: return static_cast<int64_t>(x + y);
    case ScalarOp::Sub: return static_cast<int64_t>(x - y);
    case ScalarOp::Mul: return static_cast<int64_t>(x * y);
    case ScalarOp::Div: return b == 0 || b == -1 ? static_cast<int64_t>(-x) : a / b;
    case ScalarOp::Rem: return b == 0 || b == -1 ? 0 : a % b;
    case ScalarOp::And: return a & b;
    case ScalarOp::Or: return a | b;
    case ScalarOp::Xor: return a ^ b;
    default: return order(op, a, b);
  }
}

Known on_floats(ScalarOp op, double a, double b) {
  switch (op) {
    case ScalarOp::Neg: return -a;
    case ScalarOp::Abs: return std::abs(a);
    case ScalarOp::Floor: return std::floor(a);
    case ScalarOp::Ceil: return std::ceil(a);
    case ScalarOp::Round: return std::nearbyint(a);
    case ScalarOp::Trunc: return std::trunc(a);
    case ScalarOp::Sqrt: return std::sqrt(a);
    case ScalarOp::Add: return a + b;
    case ScalarOp::Sub: return a - b;
    case ScalarOp::Mul: return a * b;
    case ScalarOp::Div: return a / b;
    case ScalarOp::Rem: return std::fmod(a, b);
    case ScalarOp::Pow: return std::pow(a, b);
    case ScalarOp::CopySign: return std::copysign(a, b);
    default: return order(op, a, b);
  }
}

Known on_scalars(ScalarOp op, Scalar a, Scalar b) {
  if (const auto* real = std::get_if<double>(&a)) return on_floats(op, *real, std::get<double>(b));
  if (op == ScalarOp::Not && std::holds_alternative<bool>(a)) return !std::get<bool>(a);
  return on_integers(op, Literal::of(a, DType::I64).bits, Literal::of(b, DType::I64).bits);
}

Known converted(Known value, DType dtype) {
  if (!value || is_half(dtype)) return std::nullopt;
  const auto* real = std::get_if<double>(&*value);
  constexpr double kSafe = 2147483647;
  if (real && is_integer(dtype) && !(std::abs(*real) <= kSafe)) return std::nullopt;
  return scalar_of(Literal::of(*value, dtype), dtype);
}

int64_t flatten(const Shape& index, const Shape& shape) {
  int64_t position = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis)
    position = position * shape[axis] + index[axis];
  return position;
}

Shape unflatten(int64_t position, const Shape& shape) {
  Shape index(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; position /= shape[axis]) {
    index[axis] = position % shape[axis];
  }
  return index;
}

class Evaluator {
 public:
  // The element at a row-major position.
  Known at(Value x, int64_t position) {
    if (--budget_ < 0) return std::nullopt;
    const Node& node = x.node();
    if (const auto* fill = node.as<op::Fill>()) return scalar_of(fill->value, x.dtype());
    if (node.is<op::Iota>()) return position;
    if (node.is<op::Reshape>()) return at(x.operand(0), position);
    if (node.is<op::Map>()) return converted(mapped(x, position), x.dtype());
    if (node.is<op::Reindex>()) return reindexed(x, position);
    if (node.is<op::Concat>()) return concatenated(x, position);
    if (node.is<op::Reduce>() && numel(node.type.shape) == 1) return reduced(x);
    return std::nullopt;
  }

 private:
  Known mapped(Value x, int64_t position) {
    const ScalarOp op = x.node().as<op::Map>()->op;
    const Known a = at(x.operand(0), position);
    if (!a || op == ScalarOp::Cast) return a;
    if (op == ScalarOp::Select) return at(x.operand(std::get<bool>(*a) ? 1 : 2), position);
    const Known b = info(op).arity == 1 ? a : at(x.operand(1), position);
    return b ? on_scalars(op, *a, *b) : std::nullopt;
  }

  Known reindexed(Value x, int64_t position) {
    const op::Reindex& reindex = *x.node().as<op::Reindex>();
    const Shape index = unflatten(position, reindex.shape);
    Shape source = reindex.start;
    for (const auto& term : reindex.terms) source[term.source] += term.step * index[term.axis];
    return at(x.operand(0), flatten(source, x.operand(0).shape()));
  }

  Known concatenated(Value x, int64_t position) {
    const int64_t axis = x.node().as<op::Concat>()->axis;
    Shape index = unflatten(position, x.shape());
    size_t part = 0;
    while (index[axis] >= x.operand(part).extent(axis))
      index[axis] -= x.operand(part++).extent(axis);
    return at(x.operand(part), flatten(index, x.operand(part).shape()));
  }

  Known reduced(Value x) {
    const ScalarOp combine = x.node().as<op::Reduce>()->combine;
    const int64_t count = numel(x.operand(0).shape());
    if (is_float(x.dtype()) || count > budget_) return std::nullopt;
    Known total = scalar_of(identity(combine, x.dtype()), x.dtype());
    for (int64_t i = 0; i < count && total; ++i) {
      const Known next = at(x.operand(0), i);
      total = next ? converted(on_scalars(combine, *total, *next), x.dtype()) : next;
    }
    return total;
  }

  // Shared operands are evaluated once per use, so a deep graph has to be given up.
  int64_t budget_ = 512;
};

}  // namespace

std::optional<Scalar> known_element(Value x) {
  return numel(x.node().type.shape) == 1 ? known_element(x, 0) : std::nullopt;
}

std::optional<Scalar> known_element(Value x, int64_t position) {
  return Evaluator().at(x, position);
}

Scalar scalar_of(Literal literal, DType dtype) {
  if (dtype == DType::Bool) return literal.bits != 0;
  return is_float(dtype) ? Scalar(literal.as_double()) : Scalar(literal.bits);
}

double as_double(Scalar value) { return Literal::of(value, DType::F64).as_double(); }

void require(Value condition, const char* fault) {
  if (numel(condition.shape()) == 0) return;
  if (const Known known = known_element(condition)) {
    decline_unless(std::get<bool>(*known), fault);
  } else {
    condition.builder->check(condition);
  }
}

}  // namespace glow::aten
