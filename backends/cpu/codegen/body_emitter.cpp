#include "backends/cpu/codegen/body_emitter.h"

#include <llvm/Analysis/VectorUtils.h>

#include "backends/cpu/codegen/primitives.h"
#include "torch_glow/ir/error.h"
#include "torch_glow/kernels/loop_order.h"
#include "torch_glow/kernels/math.h"
#include "torch_glow/kernels/parameters.h"

namespace glow::cpu {
namespace {

using Kind = Instr::Kind;

Val read_lanes(FunctionBuilder& f, llvm::FixedVectorType* type,
               llvm::function_ref<Val(int)> place) {
  Val lanes = llvm::PoisonValue::get(type);
  for (int lane = 0; lane < static_cast<int>(type->getNumElements()); ++lane)
    lanes = f.ir.CreateInsertElement(lanes, f.read(type->getElementType(), place(lane)), lane);
  return lanes;
}

}  // namespace

BodyEmitter::BodyEmitter(FunctionBuilder& f, const BodySpec& spec, bool inner_vectors,
                         size_t bindings)
    : body(expand_math(spec.body)),
      f_(f),
      vector_variable_((inner_vectors ? body.inner : body.outer).back().variable),
      varies_(varies_with(body, {{vector_variable_}})),
      index_type_(f.ir.getIntNTy(spec.narrow ? 32 : 64)),
      parameters_(f.pointer_argument(bindings + offsetof(Bindings, parameters))) {
  const Val slots = f.pointer_argument(bindings + offsetof(Bindings, slots));
  const auto bind = [&](int32_t slot) {
    if (slot >= std::ssize(slots_)) slots_.resize(slot + 1);
    if (slot >= 0) slots_[slot] = f.read(f.ir.getPtrTy(), f.advance(slots, int64_t{8} * slot));
  };
  for (const Instr& instr : body.instrs) bind(instr.slot);
  for (const Store& store : body.stores) bind(store.slot);
}

Val BodyEmitter::number(int64_t value) {
  const auto parameter = parameter_of(value);
  return parameter ? f_.read(f_.ir.getInt64Ty(), f_.advance(parameters_, 8 * *parameter))
                   : f_.number(value);
}

Val BodyEmitter::value(Point& point, InstrId id) {
  if (point.values[id] == nullptr) point.values[id] = compute(point, id);
  return point.values[id];
}

void BodyEmitter::emit_available(Point& point) {
  for (InstrId id = 0; id < body.size(); ++id) {
    const Kind kind = body[id].kind;
    bool available = kind != Kind::Variable && kind != Kind::Sum && kind != Kind::Reduce;
    Instr::for_each_use(body[id], [&](InstrId use) { available &= point.values[use] != nullptr; });
    if (available) value(point, id);
  }
}

void BodyEmitter::finish(Point point, Val row, Val column, Val sums) {
  point.values[body.outer[0].variable] = row;
  point.values[body.outer[1].variable] = column;
  for (InstrId id = 0; id < body.size(); ++id) {
    if (body[id].kind == Kind::Sum) point.values[id] = sums;
  }
  for (const Store& each : body.stores) store(point, each);
}

Val BodyEmitter::like_index(Val index, Val scalar) {
  scalar = f_.ir.CreateTrunc(scalar, index_type_);
  const auto* lanes = llvm::dyn_cast<llvm::FixedVectorType>(index->getType());
  return lanes != nullptr ? f_.splat(scalar, static_cast<int>(lanes->getNumElements())) : scalar;
}

bool BodyEmitter::tests_stretch(InstrId test) const {
  const Index& index = body[test].index;
  return body[test].kind == Kind::Within && std::abs(index.coefficient(vector_variable_)) == 1 &&
         is_affine(body, index);
}

Val BodyEmitter::stretch_start(Point& point, InstrId test, Val extent) {
  const Address address = split(point, body[test].index);
  return address.step > 0 ? f_.ir.CreateNeg(address.uniform)
                          : f_.sub(f_.add(address.uniform, f_.number(1)), extent);
}

Val BodyEmitter::is_wanted(Point& point, InstrId load) {
  const auto selects = [&](const Instr& instr) {
    return instr.is_apply(ScalarOp::Select) && instr.operands[1] == load;
  };
  const auto select = std::ranges::find_if(body.instrs, selects);
  if (select == body.instrs.end() || !tests_stretch(select->operands[0])) return nullptr;
  auto uses = std::ranges::count(body.stores, load, &Store::value);
  for (const Instr& instr : body.instrs)
    Instr::for_each_use(instr, [&](InstrId use) { uses += use == load; });
  const Instr& test = body[select->operands[0]];
  // A load that lacks one of the test's variables serves other points too.
  const auto is_lacked = [&](const Index::Term& term) {
    return body[load].index.coefficient(term.value) == 0;
  };
  if (uses > 1 || std::ranges::any_of(test.index.terms, is_lacked)) return nullptr;
  const Val extent = number(test.number);
  const Val last =
      f_.add(stretch_start(point, select->operands[0], extent), f_.sub(extent, f_.number(1)));
  return f_.ir.CreateICmpULT(last, f_.add(extent, f_.number(point.width - 1)));
}

Val BodyEmitter::within(Point& point, InstrId test, Val extent) {
  auto& ir = f_.ir;
  if (tests_stretch(test) && point.width >= f_.target.vector_bytes) {
    // The stretch's ends fit bytes, where indices would fill four vectors.
    const auto lane_at = [&](Val place) {
      const Val inside = f_.min(place, f_.number(point.width));
      return ir.CreateTrunc(ir.CreateBinaryIntrinsic(llvm::Intrinsic::smax, inside, f_.number(0)),
                            ir.getInt8Ty());
    };
    const Val from = stretch_start(point, test, extent);
    const Val first = lane_at(from), end = lane_at(f_.add(from, extent));
    return ir.CreateICmpULT(
        f_.sub(f_.lane_numbers(ir.getInt8Ty(), point.width), f_.splat(first, point.width)),
        f_.splat(f_.sub(end, first), point.width));
  }
  const Val indices = whole(point, body[test].index, varies_[test]);
  return ir.CreateICmpULT(indices, like_index(indices, extent));
}

Val BodyEmitter::compute(Point& point, InstrId id) {
  auto& ir = f_.ir;
  const Instr& instr = body[id];
  const auto widened = [&](Val index) {
    return ir.CreateSExt(index, f_.shaped_like(index, ir.getInt64Ty()));
  };
  switch (instr.kind) {
    case Kind::Constant: return emit_literal(f_, number(instr.number), instr.dtype);
    case Kind::Position: return widened(whole(point, instr.index, varies_[id]));
    case Kind::Quotient: {
      const Val index = whole(point, instr.index, varies_[id]);
      return widened(ir.CreateUDiv(index, like_index(index, number(instr.number))));
    }
    case Kind::Within: return within(point, id, number(instr.number));
    case Kind::Load: return load(point, id);
    case Kind::Apply: {
      // A test of the row joins one of the lanes as an extent of 0: LLVM packs and unpacks ANDed
      // masks.
      if (instr.is_apply(ScalarOp::And) && varies_[id] && !varies_[instr.operands[0]] &&
          body[instr.operands[1]].kind == Kind::Within) {
        const InstrId lanes = instr.operands[1];
        return within(point, lanes,
                      ir.CreateSelect(value(point, instr.operands[0]), number(body[lanes].number),
                                      f_.number(0)));
      }
      std::vector<Val> operands;
      DType last = instr.dtype;
      Instr::for_each_use(instr, [&](InstrId use) {
        operands.push_back(varies_[id] ? vector(point, use) : value(point, use));
        last = body[use].dtype;
      });
      // LLVM would spread one test over a vector of bytes lane by lane.
      if (instr.is_apply(ScalarOp::Select) && size_of(instr.dtype) == 1)
        operands[0] = value(point, instr.operands[0]);
      return emit_primitive(f_, instr.op, operands, last, instr.dtype);
    }
    case Kind::Variable:
    case Kind::Reduce:
    case Kind::Sum: break;
  }
  fail("$", id, " is used outside its loop in\n", body);
}

BodyEmitter::Address BodyEmitter::split(Point& point, const Index& index) {
  auto& ir = f_.ir;
  Address address{number(index.offset)};
  for (const auto& [id, coefficient] : index.terms) {
    const Val term = value(point, id);
    if (id == vector_variable_) address.step = coefficient;
    if (!term->getType()->isVectorTy()) {
      address.uniform = f_.add(address.uniform, f_.mul(term, number(coefficient)));
      continue;
    }
    const Val part =
        f_.mul(ir.CreateTrunc(term, f_.shaped_like(term, index_type_)),
               f_.splat(ir.CreateTrunc(number(coefficient), index_type_), point.width));
    address.scattered = address.scattered == nullptr ? part : f_.add(address.scattered, part);
  }
  return address;
}

Val BodyEmitter::whole(Point& point, const Index& index, bool as_vector) {
  auto& ir = f_.ir;
  const Address address = split(point, index);
  const Val uniform = ir.CreateTrunc(address.uniform, index_type_);
  if (!as_vector) return uniform;
  const Val step = f_.splat(ir.CreateTrunc(number(address.step), index_type_), point.width);
  const Val ramp = f_.add(f_.splat(uniform, point.width),
                          f_.mul(f_.lane_numbers(index_type_, point.width), step));
  return address.scattered == nullptr ? ramp : f_.add(ramp, address.scattered);
}

Val BodyEmitter::lane_pointer(Val pointer, llvm::Type* element, int64_t step, int lane) {
  return f_.ir.CreateGEP(element, pointer, f_.mul(number(step), f_.number(lane)));
}

Val BodyEmitter::load(Point& point, InstrId id) {
  auto& ir = f_.ir;
  const Instr& instr = body[id];
  llvm::Type* element = f_.memory_type(instr.dtype);
  auto* vector_type = llvm::FixedVectorType::get(element, point.width);
  const llvm::Align alignment(1);  // A tensor that is mapped from a file can start anywhere.
  const Val guard = instr.operands[0] == kNoInstr ? nullptr : value(point, instr.operands[0]);
  const bool lane_guards = guard != nullptr && guard->getType()->isVectorTy();
  const Address address = split(point, instr.index);
  const Val pointer = ir.CreateGEP(element, slots_[instr.slot], address.uniform);
  const auto guarded = [&] {
    const Val wanted = guard != nullptr ? guard : is_wanted(point, id);
    return wanted == nullptr ? pointer : ir.CreateSelect(wanted, pointer, f_.zeros());
  };

  const bool regular = address.scattered == nullptr;
  Val result = nullptr;
  if (!varies_[id]) {
    result = f_.read(element, guarded());
  } else if (regular && address.step == 1 && !lane_guards) {
    result = f_.read(vector_type, guarded());
  } else if (regular && address.step == 1 &&
             (size_of(instr.dtype) >= 4 || f_.target.vector_bytes == 64)) {
    result = ir.CreateMaskedLoad(vector_type, pointer, alignment, guard,
                                 llvm::Constant::getNullValue(vector_type));
  } else if (regular && guard == nullptr) {
    result = strided_load(pointer, element, address.step, point.width);
  } else {
    Val indices = whole(point, instr.index, true);
    if (guard != nullptr)
      indices = ir.CreateSelect(guard, indices, llvm::Constant::getNullValue(indices->getType()));
    const auto by_lanes = [&] {
      return read_lanes(f_, vector_type, [&](int lane) {
        return ir.CreateGEP(element, slots_[instr.slot], ir.CreateExtractElement(indices, lane));
      });
    };
    if (regular && address.step == 1) {
      // Narrow elements have no masked load, but most vectors need no mask.
      const Variable loaded = f_.zeroed(vector_type);
      f_.choose(
          ir.CreateAndReduce(guard), [&] { loaded.set(f_.load(vector_type, pointer)); },
          [&] { loaded.set(by_lanes()); });
      result = loaded.get();
    } else if (const auto listed = guard == nullptr ? listed_term(instr.index) : std::nullopt) {
      // Reading a list of indices again, one by one, takes half as long as moving them out of a
      // vector. That will do unless clamping or wrapping has changed one.
      const Instr& list = body[listed->list];
      const Val first = this->pointer(point, list.slot, list.index, list.dtype);
      const Val given = emit_cast(f_, value(point, listed->list), list.dtype, DType::I64);
      const Val unchanged = ir.CreateICmpEQ(given, value(point, listed->term.value));
      const auto place = [&](int lane) {
        const Val index =
            f_.read(f_.type(list.dtype), f_.advance(first, lane * size_of(list.dtype)));
        const Val offset =
            f_.mul(emit_cast(f_, index, list.dtype, DType::I64), number(listed->term.coefficient));
        return ir.CreateGEP(element, lane_pointer(pointer, element, address.step, lane), offset);
      };
      const Variable loaded = f_.zeroed(vector_type);
      f_.choose(
          ir.CreateAndReduce(unchanged), [&] { loaded.set(read_lanes(f_, vector_type, place)); },
          [&] { loaded.set(by_lanes()); });
      result = loaded.get();
    } else {
      result = by_lanes();
    }
  }
  return instr.dtype == DType::Bool ? ir.CreateIsNotNull(result) : result;
}

Val BodyEmitter::strided_load(Val pointer, llvm::Type* element, int64_t step, int width) {
  auto& ir = f_.ir;
  auto* type = llvm::FixedVectorType::get(element, width);
  if (step == -1)
    return ir.CreateVectorReverse(f_.read(type, lane_pointer(pointer, element, -1, width - 1)));
  if (step > 1 && step <= kMostShuffledStride && width >= kMostShuffledStride) {
    // The last vector is moved back, to end on the last element that is wanted.
    const auto stride = static_cast<int>(step);
    const int last_start = (width - 1) * stride + 1 - width;
    std::vector<Val> parts(stride);
    for (int i = 0; i < stride; ++i) {
      parts[i] = f_.read(type, lane_pointer(pointer, element, 1, std::min(i * width, last_start)));
    }
    std::vector<int> picks(width);
    for (int lane = 0; lane < width; ++lane) {
      picks[lane] = lane * stride + (lane * stride >= (stride - 1) * width ? stride - 1 : 0);
    }
    return ir.CreateShuffleVector(llvm::concatenateVectors(ir, parts), picks);
  }
  return read_lanes(f_, type, [&](int lane) { return lane_pointer(pointer, element, step, lane); });
}

std::optional<BodyEmitter::ListedTerm> BodyEmitter::listed_term(const Index& index) const {
  const auto is_scattered = [&](const Index::Term& term) {
    return term.value != vector_variable_ && varies_[term.value];
  };
  if (std::ranges::count_if(index.terms, is_scattered) != 1) return std::nullopt;
  const Index::Term term = *std::ranges::find_if(index.terms, is_scattered);
  InstrId id = term.value;
  while (body[id].is_apply(ScalarOp::Min) || body[id].is_apply(ScalarOp::Max) ||
         body[id].is_apply(ScalarOp::Cast) || body[id].is_apply(ScalarOp::Select)) {
    id = body[id].operands[body[id].is_apply(ScalarOp::Select) ? 2 : 0];
  }
  const Instr& list = body[id];
  if (list.kind != Kind::Load || !is_integer(list.dtype) || list.operands[0] != kNoInstr ||
      list.index.coefficient(vector_variable_) != 1 || !is_affine(body, list.index)) {
    return std::nullopt;
  }
  return ListedTerm{term, id};
}

void BodyEmitter::store(Point& point, const Store& store) {
  auto& ir = f_.ir;
  llvm::Type* element = f_.memory_type(body[store.value].dtype);
  Val data = value(point, store.value);
  if (body[store.value].dtype == DType::Bool)
    data = ir.CreateZExt(data, f_.shaped_like(data, element));
  const Address address = split(point, store.index);
  const Val pointer = ir.CreateGEP(element, slots_[store.slot], address.uniform);
  if (address.scattered == nullptr && address.step == 0 && !data->getType()->isVectorTy()) {
    return f_.store(data, pointer);
  }
  data = f_.splat(data, point.width);
  if (address.scattered == nullptr && address.step == 1) return f_.store(data, pointer);
  for (int lane = 0; lane < point.width; ++lane) {
    const Val place =
        address.scattered == nullptr
            ? lane_pointer(pointer, element, address.step, lane)
            : ir.CreateGEP(element, slots_[store.slot],
                           ir.CreateExtractElement(whole(point, store.index, true), lane));
    f_.store(ir.CreateExtractElement(data, lane), place);
  }
}

std::ostream& operator<<(std::ostream& out, const BodySpec& spec) {
  return out << (spec.narrow ? "narrow\n" : "wide\n") << key_of(spec.body);
}

}  // namespace glow::cpu
