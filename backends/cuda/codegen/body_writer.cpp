#include "backends/cuda/codegen/body_writer.h"

#include <algorithm>

#include "backends/cuda/codegen/primitives.h"

namespace glow::cuda {
namespace {

using Kind = Instr::Kind;

// More lanes than this would only multiply a thread's registers.
constexpr int64_t kMostLanes = 8;

bool has_index_type(const Instr& instr) {
  return instr.kind == Kind::Variable || instr.kind == Kind::Quotient;
}

}  // namespace

Lanes lanes_for(const Body& body, std::span<const Place> slots, const Loop& loop) {
  for (int64_t width = kMostLanes; width > 1; width /= 2) {
    if (loop.extent % width != 0) continue;
    Source unused;
    const BodyWriter writer(unused, body, slots, {loop.variable, width});
    const auto fits = [&](int32_t slot, const Index& index, DType dtype, InstrId guard) {
      // A mask does not decide how wide the numbers beside it are.
      return width * size_of(dtype) <= kVectorBytes && (dtype != DType::Bool || width <= 4) &&
             writer.is_vector(slot, index, dtype, guard);
    };
    bool gains = false;
    for (const Instr& instr : body.instrs) {
      gains |=
          instr.kind == Kind::Load && fits(instr.slot, instr.index, instr.dtype, instr.operands[0]);
    }
    for (const Store& store : body.stores)
      gains |= fits(store.slot, store.index, body[store.value].dtype, kNoInstr);
    if (gains) return {loop.variable, width};
  }
  return {loop.variable, 1};
}

BodyWriter::BodyWriter(Source& source, const Body& body, std::span<const Place> slots, Lanes lanes)
    : source_(source),
      body_(body),
      slots_(slots),
      lanes_(lanes),
      lanewise_(body.size()),
      expressions_(body.size()) {
  source.reach(index_reach(body));
  const bool across_rows = std::ranges::count(body.inner, lanes.variable, &Loop::variable) == 0;
  for (InstrId id = 0; id < body.size(); ++id) {
    const Instr& instr = body[id];
    bool differs = id == lanes.variable || instr.kind == Kind::Sum;
    if (instr.kind != Kind::Reduce || across_rows)
      Instr::for_each_use(instr, [&](InstrId use) { differs |= lanewise_[use]; });
    lanewise_[id] = lanes.width > 1 && differs && !stays_within_lanes(instr);
    if (instr.kind == Kind::Variable)
      define(id, lanewise_[id] ? text('(', name(id), " + l)") : name(id));
  }
}

// Whether a quotient or a range test changes only where the lanes of one thread end.
bool BodyWriter::stays_within_lanes(const Instr& instr) const {
  if (instr.kind != Kind::Quotient && instr.kind != Kind::Within) return false;
  return instr.number % lanes_.width == 0 && instr.index.offset % lanes_.width == 0 &&
         std::ranges::all_of(instr.index.terms, [&](const Index::Term& term) {
           return term.value == lanes_.variable
                      ? term.coefficient == 1
                      : !lanewise_[term.value] && term.coefficient % lanes_.width == 0;
         });
}

bool BodyWriter::is_vector(int32_t slot, const Index& index, DType dtype, InstrId guard) const {
  const int64_t size = size_of(dtype), alignment = std::min(kVectorBytes, size * lanes_.width);
  return lanes_.width > 1 && index.coefficient(lanes_.variable) == 1 &&
         (guard == kNoInstr || !lanewise_[guard]) &&
         (slots_[slot].byte_offset + index.offset * size) % alignment == 0 &&
         std::ranges::all_of(index.terms, [&](const Index::Term& term) {
           return term.value == lanes_.variable ||
                  (!lanewise_[term.value] && term.coefficient * size % alignment == 0);
         });
}

std::string BodyWriter::value(InstrId id) const {
  ensure(is_defined(id), "$", id, " is used before it is computed");
  return has_index_type(body_[id]) ? "(i64)" + expressions_[id] : expressions_[id];
}

std::string BodyWriter::each_lane() const {
  return text("UNROLL for (int l = 0; l < ", lanes_.width, "; ++l)");
}

std::vector<InstrId> BodyWriter::missing(std::span<const InstrId> wanted,
                                         std::span<const Store* const> stores) const {
  std::vector<bool> needed(body_.size());
  for (InstrId id : wanted) needed[id] = true;
  for (const Store* store : stores) {
    needed[store->value] = true;
    for (const auto& term : store->index.terms) needed[term.value] = true;
  }
  std::vector<InstrId> ids;
  for (InstrId id = body_.size(); id-- > 0;) {
    if (!needed[id] || is_defined(id)) continue;
    ids.push_back(id);
    Instr::for_each_use(body_[id], [&](InstrId use) { needed[use] = true; });
  }
  std::ranges::reverse(ids);
  return ids;
}

std::string BodyWriter::spell(const Index& index, bool first_lane) {
  std::string sum = index.offset != 0 || index.terms.empty() ? source_.size(index.offset) : "";
  for (const auto& [id, coefficient] : index.terms) {
    if (!sum.empty()) sum += " + ";
    if (coefficient != 1) sum += source_.size(coefficient) + " * ";
    if (!has_index_type(body_[id])) sum += "(I)";
    sum += first_lane && id == lanes_.variable ? name(id) : expressions_[id];
  }
  return sum;
}

std::string BodyWriter::address(const Instr& load, bool in_vectors) {
  return text('(', source_.pointer(load.slot, {load.dtype, false, in_vectors}), " + (",
              spell(load.index, in_vectors), "))");
}

std::string BodyWriter::expression(InstrId id) {
  const Instr& instr = body_[id];
  const auto index = [&] { return spell(instr.index, !lanewise_[id]); };
  switch (instr.kind) {
    case Kind::Constant: return source_.constant({instr.number}, instr.dtype);
    case Kind::Position: return index();
    case Kind::Quotient:
    case Kind::Within: {
      const std::string left = index();
      return text("(U)(", left, instr.kind == Kind::Within ? ") < (U)" : ") / (U)",
                  source_.size(instr.number));
    }
    case Kind::Load: {
      const std::string element =
          text(source_.pointer(instr.slot, {instr.dtype}), '[', index(), ']');
      const InstrId guard = instr.operands[0];
      return guard == kNoInstr ? element : text(value(guard), " ? ", element, " : 0");
    }
    case Kind::Apply: {
      std::array<std::string, 3> operands;
      const int arity = info(instr.op).arity;
      for (int i = 0; i < arity; ++i) operands[i] = value(instr.operands[i]);
      return primitive(instr.op, body_[instr.operands[arity - 1]].dtype, instr.dtype, operands);
    }
    case Kind::Variable:
    case Kind::Reduce:
    case Kind::Sum: break;
  }
  fail("$", id, " has to be defined by the kernel");
}

// What the lanes share comes first, with the vector loads; the rest is one loop over the lanes.
void BodyWriter::compute(std::span<const InstrId> ids) {
  std::string statements;
  for (InstrId id : ids) {
    const Instr& instr = body_[id];
    const std::string_view type = has_index_type(instr) ? "I" : type_name(instr.dtype);
    const InstrId guard = instr.operands[0];
    if (!lanewise_[id]) {
      source_.line("const ", type, ' ', name(id), " = ", expression(id), ';');
      define(id, name(id));
    } else if (instr.kind == Kind::Load && is_vector(instr.slot, instr.index, instr.dtype, guard)) {
      const std::string pack = text("Pack<", type, ", ", lanes_.width, '>');
      source_.line(pack, ' ', name(id), " = {};");
      source_.line(guard == kNoInstr ? "" : text("if (", value(guard), ") "), name(id),
                   " = *(const ", pack, "*)", address(instr, true), ';');
      define(id, name(id) + ".at[l]");
    } else {
      source_.line(type, ' ', name(id), '[', lanes_.width, "];");
      statements += text("  ", name(id), "[l] = ", expression(id), ";\n");
      define(id, name(id) + "[l]");
    }
  }
  if (!statements.empty()) source_.line(each_lane(), " {\n", statements, '}');
}

void BodyWriter::store(const Store& store, std::optional<ScalarOp> combine) {
  const DType dtype = body_[store.value].dtype;
  const bool whole = !combine && is_vector(store.slot, store.index, dtype);
  const std::string place = text('(', source_.pointer(store.slot, {dtype, true, whole}), " + (",
                                 spell(store.index, whole), "))");
  const std::string stored = value(store.value);
  if (whole) {
    const std::string pack = text("Pack<", type_name(dtype), ", ", lanes_.width, '>');
    source_.line("{ ", pack, " out; ", each_lane(), " out.at[l] = ", stored, "; *(", pack, "*)",
                 place, " = out; }");
    return;
  }
  const bool each = std::ranges::any_of(store.index.terms,
                                        [&](const auto& term) { return lanewise_[term.value]; });
  const std::string head = each || (combine && lanes_.width > 1) ? each_lane() + ' ' : "";
  if (!combine) {
    source_.line(head, '*', place, " = ", stored, ';');
  } else if (combine == ScalarOp::Add && dtype == DType::I64) {
    source_.line(head, "atomicAdd((u64*)", place, ", (u64)", stored, ");");
  } else if (combine == ScalarOp::Add) {
    source_.line(head, "atomicAdd(", place, ", ", stored, ");");
  } else if (combine != ScalarOp::Mul && !is_float(dtype)) {
    source_.line(head, combine == ScalarOp::Min ? "atomicMin(" : "atomicMax(", place, ", ", stored,
                 ");");
  } else {
    source_.line(head, "update<u", 8 * size_of(dtype), ">(", place, ", [&](", type_name(dtype),
                 " old) { return ", combined(*combine, dtype, "old", stored), "; });");
  }
}

void BodyWriter::compute_and_store(std::optional<ScalarOp> combine) {
  std::vector<const Store*> stores;
  for (const Store& each : body_.stores) stores.push_back(&each);
  compute(missing({}, stores));
  for (const Store* each : stores) store(*each, combine);
}

}  // namespace glow::cuda
