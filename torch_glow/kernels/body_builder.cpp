#include "torch_glow/kernels/body_builder.h"

#include <algorithm>
#include <numeric>
#include <ranges>

namespace glow {
namespace {

using Kind = Instr::Kind;

int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }

// index = whole * divisor + rest, where `rest` has the terms that the divisor does not divide.
std::pair<Index, Index> separate(const Index& index, int64_t divisor) {
  Index whole, rest{index.offset, {}};
  for (const auto& term : index.terms) {
    if (term.coefficient % divisor == 0) {
      whole.terms.push_back({term.value, term.coefficient / divisor});
    } else {
      rest.terms.push_back(term);
    }
  }
  return {whole, rest};
}

}  // namespace

InstrId BodyBuilder::add(Instr instr, Range range) {
  const auto [entry, fresh] = known_.try_emplace(instr, body.size());
  if (fresh) {
    body.instrs.push_back(std::move(instr));
    ranges_.push_back(range);
  }
  return entry->second;
}

Loop BodyBuilder::variable(int64_t extent) {
  return {add({.kind = Kind::Variable, .number = body.size()}, {0, extent - 1}), extent};
}

InstrId BodyBuilder::constant(Scalar value, DType dtype) {
  return literal(Literal::of(value, dtype), dtype);
}

InstrId BodyBuilder::literal(Literal value, DType dtype) {
  return add({.kind = Kind::Constant, .dtype = dtype, .number = value.bits});
}

InstrId BodyBuilder::position(const Index& index) {
  return add({.kind = Kind::Position, .index = index});
}

// Only for values so small that their sums and products cannot overflow.
std::optional<Index> BodyBuilder::as_index(InstrId id) const {
  if (id == kNoInstr || body[id].dtype != DType::I64 ||
      (body[id].kind != Kind::Constant && body[id].kind != Kind::Position))
    return std::nullopt;
  const Index index = body[id].kind == Kind::Constant ? Index{body[id].number, {}} : body[id].index;
  const Range bounds = range(index);
  constexpr int64_t kSmall = 1 << 28;
  return bounds.low > -kSmall && bounds.high < kSmall ? std::optional(index) : std::nullopt;
}

// Arithmetic on positions stays an index: its range is known, and it needs no 64-bit lanes.
InstrId BodyBuilder::apply_to_indices(ScalarOp op, InstrId a, InstrId b) {
  const std::optional<Index> x = as_index(a), y = as_index(b);
  if (!x || !y || (x->terms.empty() && y->terms.empty())) return kNoInstr;
  if (op == ScalarOp::Add || op == ScalarOp::Sub)
    return position(*x + *y * (op == ScalarOp::Add ? 1 : -1));
  if (op == ScalarOp::Mul && y->terms.empty()) return position(*x * y->offset);
  if (op == ScalarOp::Div && y->terms.empty() && y->offset > 0 && range(*x).low >= 0)
    return position(divide(*x, y->offset));
  if (op != ScalarOp::Lt && op != ScalarOp::Le) return kNoInstr;
  const Index slack = *y + *x * -1 + (op == ScalarOp::Lt ? -1 : 0);
  return add({.kind = Kind::Within,
              .dtype = DType::Bool,
              .index = slack,
              .number = std::max<int64_t>(range(slack).high + 1, 0)});
}

InstrId BodyBuilder::apply(ScalarOp op, InstrId a, InstrId b, InstrId c) {
  if (const InstrId folded = apply_to_indices(op, a, b); folded != kNoInstr) return folded;
  return add(application(body, op, a, b, c));
}

InstrId BodyBuilder::convert(ScalarOp op, InstrId a, DType dtype) {
  if (body[a].dtype == dtype) return a;
  return add({.kind = Kind::Apply, .dtype = dtype, .op = op, .operands = {a, kNoInstr, kNoInstr}});
}

InstrId BodyBuilder::load(int32_t slot, DType dtype, Index index, InstrId guard) {
  return add({.kind = Kind::Load,
              .dtype = dtype,
              .operands = {guard, kNoInstr, kNoInstr},
              .index = std::move(index),
              .slot = slot});
}

InstrId BodyBuilder::reduce(ScalarOp combine, InstrId operand) {
  return add({.kind = Kind::Reduce,
              .dtype = body[operand].dtype,
              .op = combine,
              .operands = {operand, kNoInstr, kNoInstr}});
}

InstrId BodyBuilder::sum(DType dtype) { return add({.kind = Kind::Sum, .dtype = dtype}); }

void BodyBuilder::store(int32_t slot, Index index, InstrId value) {
  body.stores.push_back({slot, std::move(index), value});
}

Index BodyBuilder::clamped(InstrId value, int64_t extent) {
  if (body[value].kind == Kind::Position && known_within(body[value].index, extent) == true) {
    return body[value].index;
  }
  const InstrId floored = apply(ScalarOp::Max, value, literal({0}, DType::I64));
  const InstrId bounded = apply(ScalarOp::Min, floored, literal({extent - 1}, DType::I64));
  ranges_[bounded] = {0, extent - 1};
  return Index::of(bounded);
}

Index BodyBuilder::divide(const Index& index, int64_t divisor) {
  auto [whole, rest] = separate(index, divisor);
  const Range bounds = range(rest);
  whole.offset = floor_div(bounds.low, divisor);
  const int64_t most = floor_div(bounds.high, divisor) - whole.offset;
  if (most == 0) return whole;
  rest.offset -= whole.offset * divisor;

  // (g * p + q) / (g * d) is p / d when 0 <= q < g.
  for (const auto& term : rest.terms) {
    const int64_t factor = std::gcd(term.coefficient, divisor);
    if (factor == 1) continue;
    auto [coarse, fine] = separate(rest, factor);
    const Range slack = range(fine);
    coarse.offset = floor_div(slack.low, factor);
    if (coarse.offset == floor_div(slack.high, factor)) {
      return whole + divide(coarse, divisor / factor);
    }
  }
  // (x / a + y) / d is (x + a * y) / (a * d).
  for (const auto& term : rest.terms) {
    const Instr inner = body[term.value];
    if (inner.kind != Kind::Quotient || term.coefficient != 1) continue;
    const Index others = rest + Index::of(term.value) * -1;
    return whole + divide(inner.index + others * inner.number, inner.number * divisor);
  }
  return whole +
         Index::of(add({.kind = Kind::Quotient, .index = rest, .number = divisor}, {0, most}));
}

Coordinates BodyBuilder::unflatten(const Index& position, const Shape& shape) {
  // A remainder is written x - d * (x / d), so that the parts cancel when they are put together.
  const Strides strides = contiguous_strides(shape);
  Coordinates at(shape.size());
  Index previous;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    Index quotient = divide(position, strides[axis]);
    at[axis] = quotient + previous * -shape[axis];
    previous = std::move(quotient);
  }
  return at;
}

BodyBuilder::Range BodyBuilder::range(Index index) const {
  Range total;
  const auto widen = [&](int64_t factor, Range part) {
    total.low += (Index{factor > 0 ? part.low : part.high} * factor).offset;
    total.high += (Index{factor > 0 ? part.high : part.low} * factor).offset;
  };
  // The two halves of a remainder, k * x - k * d * (x / d), are bounded together.
  const std::vector<Index::Term> terms = index.terms;
  for (const auto& term : terms | std::views::reverse) {
    const Instr& quotient = body[term.value];
    const int64_t coefficient = index.coefficient(term.value);
    if (quotient.kind != Kind::Quotient || coefficient == 0) continue;
    // Whether the index holds a multiple of `dividend` - `divisor` * this quotient.
    const auto take = [&](const Index& dividend, int64_t divisor) {
      const int64_t k = -coefficient / divisor;
      if (coefficient % divisor != 0 ||
          !std::ranges::all_of(dividend.terms, [&](const Index::Term& part) {
            return index.coefficient(part.value) == k * part.coefficient;
          })) {
        return false;
      }
      index = index + (dividend + Index::of(term.value) * -divisor) * -k;
      widen(k, {0, divisor - 1});
      return true;
    };
    if (take(quotient.index, quotient.number)) continue;
    // x / (a * d) is also (x / a) / d.
    for (const auto& other : terms) {
      const Instr& finer = body[other.value];
      if (finer.kind == Kind::Quotient && finer.index == quotient.index &&
          finer.number < quotient.number && quotient.number % finer.number == 0 &&
          take(Index::of(other.value), quotient.number / finer.number)) {
        break;
      }
    }
  }
  for (const auto& term : index.terms) widen(term.coefficient, ranges_[term.value]);
  return {total.low + index.offset, total.high + index.offset};
}

std::optional<bool> BodyBuilder::known_within(const Index& index, int64_t extent) const {
  const Range bounds = range(index);
  if (bounds.high < 0 || bounds.low >= extent || extent == 0) return false;
  if (bounds.low >= 0 && bounds.high < extent) return true;
  return std::nullopt;
}

InstrId BodyBuilder::within(const Coordinates& at, const Shape& shape) {
  InstrId all = kNoInstr;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (known_within(at[axis], shape[axis]) == true) continue;
    const InstrId inside =
        add({.kind = Kind::Within, .dtype = DType::Bool, .index = at[axis], .number = shape[axis]});
    all = all == kNoInstr ? inside : apply(ScalarOp::And, all, inside);
  }
  return all;
}

Instr application(const Body& body, ScalarOp op, InstrId a, InstrId b, InstrId c) {
  const DType dtype = is_comparison(op) ? DType::Bool : body[c == kNoInstr ? a : c].dtype;
  return {.kind = Kind::Apply, .dtype = dtype, .op = op, .operands = {a, b, c}};
}

Index dot(const Coordinates& at, const Strides& strides) {
  Index sum;
  for (size_t axis = 0; axis < at.size(); ++axis) sum = sum + at[axis] * strides[axis];
  return sum;
}

Index flatten(const std::vector<Loop>& loops) {
  Index position;
  for (const Loop& loop : loops) position = position * loop.extent + Index::of(loop.variable);
  return position;
}

}  // namespace glow
