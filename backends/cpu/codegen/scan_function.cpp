#include "backends/cpu/codegen/scan_function.h"

#include <llvm/IR/MDBuilder.h>

#include <array>

#include "backends/cpu/codegen/order_key.h"
#include "backends/cpu/codegen/transposed_blocks.h"
#include "torch_glow/ir/error.h"

namespace glow::cpu {
namespace {

using enum DType;

// A fold so far. It is a total alone, or else an integer key that grows with the extreme, and the
// bits of that extreme's result. Comparing floats would make the chain twice as long.
using State = std::vector<Val>;

class ScanGenerator {
 public:
  ScanGenerator(FunctionBuilder& f, const ScanSpec& spec)
      : f_(f),
        spec_(spec),
        combine_(spec.scan.combine),
        element_(compute_type(spec.scan.positions ? spec.from : spec.to)),
        keyed_(spec.scan.positions ||
               (is_float(element_) && (combine_ == ScalarOp::Min || combine_ == ScalarOp::Max))),
        key_(key_type(element_)),
        total_(keyed_               ? (spec.scan.positions ? (spec.long_lines ? I64 : I32) : key_)
               : is_float(element_) ? F64
               : size_of(element_) < 4 ? I32
                                       : element_) {}

  void generate() {
    const Val span = integer(offsetof(ScanArguments, span));
    const Val last = f_.sub(integer(offsetof(ScanArguments, breadth)), span);
    f_.loop(integer(offsetof(ScanArguments, begin)), integer(offsetof(ScanArguments, end)), 1,
            [&](Val bundle) {
              const Val first = f_.min(f_.mul(bundle, span), last);
              if (spec_.run > 0) return scan_transposed(first);
              spec_.along ? scan_along(first) : scan_across(first, span);
            });
  }

 private:
  // Room for the states of several vectors, which LLVM keeps in registers if it can tell them
  // apart.
  struct Store {
    std::vector<llvm::Type*> types;
    std::vector<Val> places;
  };

  Val integer(size_t argument) { return f_.integer_argument(argument); }
  Val spread(Val scalar, int width) { return width == 1 ? scalar : f_.splat(scalar, width); }

  Store make_store(int width, int64_t count) {
    Store store;
    for (const Val part : neutral(width)) {
      store.types.push_back(part->getType());
      store.places.push_back(f_.stack_memory(part->getType(), static_cast<int>(count)));
    }
    return store;
  }

  State get(const Store& store, Val i) {
    State state;
    for (size_t part = 0; part < store.types.size(); ++part) {
      llvm::Type* type = store.types[part];
      state.push_back(f_.load(type, f_.ir.CreateGEP(type, store.places[part], i)));
    }
    return state;
  }

  void set(const Store& store, Val i, const State& state) {
    for (size_t part = 0; part < state.size(); ++part)
      f_.store(state[part], f_.ir.CreateGEP(store.types[part], store.places[part], i));
  }

  State neutral(int width) {
    const auto constant = [&](Literal value, DType dtype) {
      return spread(emit_literal(f_, f_.number(value.bits), dtype), width);
    };
    if (!keyed_) return {constant(identity(combine_, element_), total_)};
    return {constant(identity(ScalarOp::Max, key_), key_), constant({0}, total_)};
  }

  State fold(const State& earlier, const State& later) {
    auto& ir = f_.ir;
    if (!keyed_)
      return {emit_primitive(f_, combine_, std::array{earlier[0], later[0]}, total_, total_)};
    const Val result =
        ir.CreateSelect(ir.CreateICmpSGT(earlier[0], later[0]), earlier[1], later[1]);
    // LLVM would branch on the data.
    if (auto* select = llvm::dyn_cast<llvm::SelectInst>(result)) {
      select->setMetadata(llvm::LLVMContext::MD_unpredictable,
                          llvm::MDBuilder(ir.getContext()).createUnpredictable());
    }
    return {ir.CreateBinaryIntrinsic(llvm::Intrinsic::smax, earlier[0], later[0]), result};
  }

  // A NaN is the extreme in both directions.
  Val key_of(Val x) {
    if (combine_ == ScalarOp::Max) return emit_order_key(f_, x, element_);
    return is_float(element_) ? emit_order_key(f_, f_.ir.CreateFNeg(x), element_)
                              : f_.ir.CreateNot(emit_order_key(f_, x, element_));
  }

  Val address(size_t base, size_t along, size_t across, DType dtype, Val line, Val i) {
    const bool is_dense = spec_.along || spec_.run > 0;
    const Val offset =
        f_.add(f_.mul(line, integer(across)), is_dense ? i : f_.mul(i, integer(along)));
    return f_.ir.CreateGEP(f_.memory_type(dtype), f_.pointer_argument(base), offset);
  }
  Val source(Val line, Val i) {
    return address(offsetof(ScanArguments, in), offsetof(ScanArguments, in_along),
                   offsetof(ScanArguments, in_across), spec_.from, line, i);
  }
  Val destination(Val line, Val i) {
    return address(offsetof(ScanArguments, out), offsetof(ScanArguments, out_along),
                   offsetof(ScanArguments, out_across), spec_.to, line, i);
  }

  State read(Val line, Val i, int width) {
    llvm::Type* type = f_.memory_type(spec_.from);
    if (width > 1) type = llvm::FixedVectorType::get(type, width);
    return state_of(f_.read(type, source(line, i)), i, width);
  }
  void write(Val line, Val i, const State& state) {
    f_.store(result_of(state), destination(line, i));
  }

  // Of the elements `x` alone, which are at position `i`.
  State state_of(Val x, Val i, int width) {
    auto& ir = f_.ir;
    if (spec_.from == Bool) x = ir.CreateIsNotNull(x);
    x = emit_cast(f_, x, spec_.from, element_);
    if (!keyed_) return {emit_cast(f_, x, element_, total_)};
    if (!spec_.scan.positions)
      return {key_of(x), ir.CreateBitCast(x, f_.shaped_like(x, f_.type(total_)))};
    const Val position = spread(ir.CreateTrunc(i, f_.type(total_)), width);
    return {key_of(x), spec_.along && width > 1
                           ? f_.add(position, f_.lane_numbers(f_.type(total_), width))
                           : position};
  }

  Val result_of(const State& state) {
    Val result = state.back();
    DType dtype = total_;
    if (keyed_ && !spec_.scan.positions) {
      result = f_.ir.CreateBitCast(result, f_.shaped_like(result, f_.type(element_)));
      dtype = element_;
    }
    return emit_cast(f_, result, dtype, spec_.to == Bool ? U8 : spec_.to);
  }

  // Takes one element of `width` lines.
  void advance(const Store& store, Val vector, Val line, Val i, int width) {
    const State state = fold(get(store, vector), read(line, i, width));
    set(store, vector, state);
    write(line, i, state);
  }

  void scan_across(Val first, Val span) {
    const int width = spec_.width;
    const Store store =
        make_store(width, spec_.vectors > 0 ? spec_.vectors : kMostScanLines / width);
    const auto for_each_vector = [&](llvm::function_ref<void(Val)> emit) {
      for (int vector = 0; vector < spec_.vectors; ++vector) emit(f_.number(vector));
      if (spec_.vectors > 0) return;
      const Val count = f_.ir.CreateUDiv(f_.add(span, f_.number(width - 1)), f_.number(width));
      f_.loop(f_.number(0), count, 1, emit);
    };
    for_each_vector([&](Val vector) { set(store, vector, neutral(width)); });
    f_.loop(f_.number(0), integer(offsetof(ScanArguments, length)), 1, [&](Val i) {
      for_each_vector([&](Val vector) {
        Val start = f_.mul(vector, f_.number(width));
        if (width > 1) start = f_.min(start, f_.sub(span, f_.number(width)));
        advance(store, vector, f_.add(first, start), i, width);
      });
    });
  }

  // Takes `run` elements of each of the bundle's lines, and keeps the state after each.
  void take_runs(const Store& states, State state, Val first, Val i) {
    const auto runs = [&](DType dtype, Val memory, size_t across) {
      return Runs{f_.memory_type(dtype), memory,
                  spec_.short_length > 0 ? f_.number(spec_.short_length) : integer(across),
                  spec_.run, spec_.width};
    };
    std::vector<Val> vectors =
        load_runs(f_, runs(spec_.from, source(first, i), offsetof(ScanArguments, in_across)));
    for (int j = 0; j < spec_.run; ++j) {
      state = fold(state, state_of(vectors[j], f_.add(i, f_.number(j)), spec_.width));
      set(states, f_.number(j), state);
      vectors[j] = result_of(state);
    }
    store_runs(f_, runs(spec_.to, destination(first, i), offsetof(ScanArguments, out_across)),
               vectors);
  }

  // Of the next bundle, in the order of its addresses, as much as this one has got through.
  void prefetch_bundle(Val first, Val i) {
    const Val next = f_.add(first, f_.number(spec_.width)),
              done = f_.mul(i, f_.number(spec_.width));
    for (const auto& [start, dtype] : {std::pair(source(next, done), spec_.from),
                                       std::pair(destination(next, done), spec_.to)}) {
      for (int64_t line = 0; line < size_of(dtype) * spec_.width * spec_.run; line += 64)
        f_.prefetch(f_.advance(start, line), 1);
    }
  }

  // The last run starts early, from a state within the one before.
  void scan_transposed(Val first) {
    const Store states = make_store(spec_.width, spec_.run);
    if (spec_.short_length > 0) return take_runs(states, neutral(spec_.width), first, f_.number(0));
    const Val length = integer(offsetof(ScanArguments, length)), last = f_.number(spec_.run - 1);
    set(states, last, neutral(spec_.width));
    f_.loop(f_.number(0), length, spec_.run, [&](Val next) {
      const Val i = f_.min(next, f_.sub(length, f_.number(spec_.run)));
      if (spec_.prefetches) prefetch_bundle(first, next);
      take_runs(states, get(states, f_.sub(last, f_.sub(next, i))), first, i);
    });
  }

  // Lane i gets lane `pick(i)`, or the neutral state if that is negative.
  State shuffled(State state, llvm::function_ref<int(int)> pick) {
    std::vector<int> picks(spec_.width);
    for (int lane = 0; lane < spec_.width; ++lane)
      picks[lane] = pick(lane) < 0 ? 2 * spec_.width + pick(lane) : pick(lane);
    const State others = neutral(spec_.width);
    for (size_t part = 0; part < state.size(); ++part)
      state[part] = f_.ir.CreateShuffleVector(state[part], others[part], picks);
    return state;
  }

  // Floats are added or multiplied one after another, and only converted as vectors.
  void take_in_order(const Store& carried, Val line, Val i) {
    State state = get(carried, f_.number(0));
    Val lanes = read(line, i, spec_.width)[0];
    for (int lane = 0; lane < spec_.width; ++lane) {
      state = fold(state, {f_.ir.CreateExtractElement(lanes, lane)});
      lanes = f_.ir.CreateInsertElement(lanes, state[0], lane);
    }
    set(carried, f_.number(0), state);
    write(line, i, {lanes});
  }

  // Every lane of `carried` has the state so far.
  void take_at_once(const Store& carried, Val line, Val i) {
    const int width = spec_.width;
    const State before = get(carried, f_.number(0));
    State own = read(line, i, width);
    const auto fold_lanes = [&] {
      for (int distance = 1; distance < width; distance *= 2)
        own = fold(shuffled(own, [&](int lane) { return lane - distance; }), own);
      write(line, i, fold(before, own));
      set(carried, f_.number(0), fold(before, shuffled(own, [&](int) { return width - 1; })));
    };
    if (!keyed_) return fold_lanes();
    // Most vectors of a long line have no new extreme.
    f_.choose(f_.ir.CreateOrReduce(f_.ir.CreateICmpSGE(own[0], before[0])), fold_lanes,
              [&] { write(line, i, before); });
  }

  void scan_short(Val line) {
    State state = neutral(1);
    for (int i = 0; i < spec_.short_length; ++i) {
      state = fold(state, read(line, f_.number(i), 1));
      write(line, f_.number(i), state);
    }
  }

  void scan_along(Val line) {
    if (spec_.short_length > 0) return scan_short(line);
    const bool in_order = !keyed_ && is_float(element_);
    const int width = spec_.width, carried_width = in_order ? 1 : width;
    const Val zero = f_.number(0), length = integer(offsetof(ScanArguments, length));
    const Val whole = f_.ir.CreateAnd(length, f_.number(-width));
    const Store carried = make_store(carried_width, 1), rest = make_store(1, 1);
    set(carried, zero, neutral(carried_width));
    f_.loop(zero, whole, width, [&](Val i) {
      in_order ? take_in_order(carried, line, i) : take_at_once(carried, line, i);
    });
    State state = get(carried, zero);
    for (Val& part : state) part = in_order ? part : f_.ir.CreateExtractElement(part, uint64_t{0});
    set(rest, zero, state);
    f_.loop(whole, length, 1, [&](Val i) { advance(rest, zero, line, i, 1); });
  }

  FunctionBuilder& f_;
  const ScanSpec& spec_;
  ScalarOp combine_;
  DType element_;
  bool keyed_;
  DType key_, total_;  // Of a state's first part if it is keyed, and of its last.
};

}  // namespace

Function<ScanArguments> scan_function(Jit& jit, const ScanSpec& spec) {
  const std::string key =
      text("scan ", info(spec.scan.combine).name, spec.scan.positions, spec.along, spec.long_lines,
           spec.prefetches, ' ', spec.from, ' ', spec.to, ' ', spec.width, 'x', spec.vectors, ' ',
           spec.short_length, ' ', spec.run);
  return Function<ScanArguments>(
      jit.request(key, [spec](FunctionBuilder& f) { ScanGenerator(f, spec).generate(); }));
}

}  // namespace glow::cpu
