#include "torch_glow/kernels/body.h"

#include <algorithm>
#include <cmath>
#include <ostream>

#include "torch_glow/ir/error.h"
#include "torch_glow/ir/printer.h"

namespace glow {
namespace {

using Kind = Instr::Kind;

// Leaves room for the sums that an index is made of.
constexpr int64_t kLargestNumber = int64_t{1} << 56;

void print(std::ostream& out, const Index& index) {
  out << '[' << index.offset;
  for (const auto& term : index.terms) out << " + " << term.coefficient << "*$" << term.value;
  out << ']';
}

void print(std::ostream& out, const Instr& instr) {
  switch (instr.kind) {
    case Kind::Variable: out << "variable"; break;
    case Kind::Constant:
      out << to_string({instr.number}, instr.dtype);
      // NaNs print alike, but their bits may differ.
      if (is_float(instr.dtype) && std::isnan(Literal{instr.number}.as_double())) {
        out << ':' << instr.number;
      }
      break;
    case Kind::Position: print(out, instr.index); break;
    case Kind::Quotient:
    case Kind::Within:
      print(out, instr.index);
      out << (instr.kind == Kind::Quotient ? " / " : " within ") << instr.number;
      break;
    case Kind::Load: print(out << "load @" << instr.slot, instr.index); break;
    case Kind::Apply: out << info(instr.op).name; break;
    case Kind::Reduce: out << "reduce " << info(instr.op).name; break;
    case Kind::Sum: out << "sum"; break;
  }
  for (InstrId operand : instr.operands) {
    if (operand != kNoInstr) out << " $" << operand;
  }
}

}  // namespace

int64_t Index::coefficient(InstrId value) const {
  const auto term = std::ranges::find(terms, value, &Term::value);
  return term == terms.end() ? 0 : term->coefficient;
}

Index operator+(const Index& a, const Index& b) {
  Index sum{a.offset + b.offset, {}};
  sum.terms.reserve(a.terms.size() + b.terms.size());
  sum.terms = a.terms;
  for (const auto& term : b.terms) {
    const auto place = std::ranges::lower_bound(sum.terms, term.value, {}, &Index::Term::value);
    if (place == sum.terms.end() || place->value != term.value) {
      sum.terms.insert(place, term);
    } else {
      place->coefficient += term.coefficient;
      if (place->coefficient == 0) sum.terms.erase(place);
    }
  }
  return sum;
}

Index operator*(Index index, int64_t factor) {
  if (factor == 0) return {};
  const auto scale = [&](int64_t& number) {
    decline_unless(
        !__builtin_mul_overflow(number, factor, &number) && std::abs(number / 2) < kLargestNumber,
        "its index arithmetic is too deeply nested");
  };
  scale(index.offset);
  for (auto& term : index.terms) scale(term.coefficient);
  return index;
}

int64_t trip_count(const std::vector<Loop>& loops) {
  int64_t count = 1;
  for (const Loop& loop : loops) count *= loop.extent;
  return count;
}

std::vector<bool> varies_with(const Body& body, const std::vector<Loop>& loops) {
  const auto spread = [&](const std::vector<Loop>& seeds, const std::vector<bool>* reductions) {
    std::vector<bool> varies(body.size());
    for (const Loop& loop : seeds) varies[loop.variable] = true;
    for (InstrId id = 0; id < body.size(); ++id) {
      if (body[id].kind == Kind::Sum) {
        varies[id] = !seeds.empty();
      } else if (body[id].kind == Kind::Reduce && reductions != nullptr) {
        varies[id] = (*reductions)[id];
      } else {
        Instr::for_each_use(body[id], [&](InstrId use) { varies[id] = varies[id] || varies[use]; });
      }
    }
    return varies;
  };
  std::vector<Loop> outer = loops;
  std::erase_if(outer, [&](const Loop& loop) {
    return std::ranges::count(body.inner, loop.variable, &Loop::variable) > 0;
  });
  const std::vector<bool> with_outer = spread(outer, nullptr);
  return spread(loops, &with_outer);
}

bool is_affine(const Body& body, const Index& index) {
  return std::ranges::all_of(index.terms, [&](const Index::Term& term) {
    return body[term.value].kind == Kind::Variable;
  });
}

int cost(const Instr& instr) {
  switch (instr.kind) {
    case Kind::Variable:
    case Kind::Constant: return 0;
    case Kind::Quotient: return 4;
    case Kind::Apply: return info(instr.op).cost;
    default: return 1;
  }
}

int64_t cost(const Body& body) {
  int64_t total = std::ssize(body.stores);
  for (const Instr& instr : body.instrs) total += cost(instr);
  return total;
}

int64_t index_reach(const Body& body) {
  constexpr double kAny = 0x1p62;
  std::vector<double> bounds(body.size(), kAny);
  for (const auto* loops : {&body.outer, &body.inner}) {
    for (const Loop& loop : *loops) bounds[loop.variable] = static_cast<double>(loop.extent);
  }
  double greatest = 0;
  const auto measure = [&](const Index& index) {
    double sum = std::abs(static_cast<double>(index.offset));
    for (const auto& term : index.terms)
      sum += std::abs(static_cast<double>(term.coefficient)) * bounds[term.value];
    greatest = std::max(greatest, sum);
    return sum;
  };
  for (InstrId id = 0; id < body.size(); ++id) {
    const Instr& instr = body[id];
    const double sum = measure(instr.index);
    if (instr.kind == Instr::Kind::Quotient) bounds[id] = sum / static_cast<double>(instr.number);
    if (instr.kind == Instr::Kind::Within)
      greatest = std::max(greatest, static_cast<double>(instr.number));
    // A computed value enters an index only after it was clamped, from 0 to this constant.
    if (instr.is_apply(ScalarOp::Min) && body[instr.operands[1]].kind == Instr::Kind::Constant)
      bounds[id] = std::abs(static_cast<double>(body[instr.operands[1]].number));
  }
  for (const Store& store : body.stores) measure(store.index);
  return static_cast<int64_t>(std::min(greatest, kAny));
}

void for_each_index(Body& body, const std::function<void(Index&)>& visit) {
  for (Instr& instr : body.instrs) visit(instr.index);
  for (Store& store : body.stores) visit(store.index);
}

InstrId append(Body& body, Instr instr) {
  body.instrs.push_back(std::move(instr));
  return body.size() - 1;
}

Body rebuild(const Body& body, const std::function<InstrId(Body&, InstrId, Instr)>& emit) {
  Body result{body.outer, body.inner, {}, body.stores};
  result.instrs.reserve(body.size());
  std::vector<InstrId> ids;
  ids.reserve(body.size());
  for (InstrId id = 0; id < body.size(); ++id) {
    Instr instr = body[id];
    Instr::for_each_use(instr, [&](InstrId& use) { use = ids[use]; });
    ids.push_back(emit(result, id, std::move(instr)));
  }
  for (auto* loops : {&result.outer, &result.inner}) {
    for (Loop& loop : *loops) loop.variable = ids[loop.variable];
  }
  for (Store& store : result.stores) {
    store.value = ids[store.value];
    for (auto& term : store.index.terms) term.value = ids[term.value];
  }
  return result;
}

Body without_dead_instrs(const Body& body) {
  std::vector<bool> live(body.size());
  for (const auto* loops : {&body.outer, &body.inner}) {
    for (const Loop& loop : *loops) live[loop.variable] = true;
  }
  for (const Store& store : body.stores) {
    live[store.value] = true;
    for (const auto& term : store.index.terms) live[term.value] = true;
  }
  for (InstrId id = body.size(); id-- > 0;) {
    if (live[id]) Instr::for_each_use(body[id], [&](InstrId use) { live[use] = true; });
  }
  return rebuild(body, [&](Body& into, InstrId old, Instr instr) {
    return live[old] ? append(into, std::move(instr)) : kNoInstr;
  });
}

std::ostream& operator<<(std::ostream& out, const Body& body) {
  for (const Loop& loop : body.outer)
    out << "for $" << loop.variable << " < " << loop.extent << '\n';
  for (const Loop& loop : body.inner)
    out << "over $" << loop.variable << " < " << loop.extent << '\n';
  for (InstrId id = 0; id < body.size(); ++id) {
    print(out << "  $" << id << ": " << body[id].dtype << " = ", body[id]);
    out << '\n';
  }
  for (const Store& store : body.stores) {
    print(out << "  store @" << store.slot, store.index);
    out << " $" << store.value << '\n';
  }
  return out;
}

}  // namespace glow
