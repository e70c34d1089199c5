#include "backends/cpu/codegen/body_emitter.h"
#include "backends/cpu/codegen/primitives.h"
#include "backends/cpu/codegen/transposed_blocks.h"
#include "torch_glow/ir/error.h"
#include "torch_glow/ir/graph.h"
#include "torch_glow/kernels/math.h"
#include "torch_glow/kernels/row_stages.h"

namespace glow::cpu {
namespace {

using Point = BodyEmitter::Point;

constexpr int64_t kMostUnrolledCost = 64;
// In bytes. From 3,000 to 16,000 the speed is within 2% on Zen 5.
constexpr int64_t kStreamDistance = 8192;

class LoopGenerator {
 public:
  LoopGenerator(FunctionBuilder& f, const LoopSpec& spec)
      : f_(f),
        spec_(spec),
        emitter_(f, spec.body, spec.inner_vectors, offsetof(LoopArguments, bindings)),
        body_(emitter_.body),
        stages_(plan_row_stages(body_, spec.keeps_rows)) {}

  // The last loop of the call's steps runs on its own, and the others count up around it like an
  // odometer.
  void generate() {
    auto& ir = f_.ir;
    Point outside = emitter_.start(spec_.width);
    emitter_.emit_available(outside);
    const size_t levels = body_.outer.size() - (spec_.whole_rows ? 1 : 0);
    const Loop& last = body_.outer[levels - 1];
    const int width = spec_.inner_vectors || spec_.whole_rows ? 1 : spec_.width;
    const Val steps = step_count(last, width);
    const Val begin = f_.integer_argument(offsetof(LoopArguments, begin));
    const Val end = f_.integer_argument(offsetof(LoopArguments, end));
    Val first_row = nullptr;
    const auto run_last = [&](const Point& row, Val from, Val to) {
      f_.loop(from, to, 1, [&](Val step) {
        Point point = row;
        point.values[last.variable] = step_start(last, width, step);
        if (spec_.whole_rows) return emit_whole_row(point);
        if (spec_.rows == 1) return emit_points({&point, 1});
        emit_tile(point, first_row);
      });
    };
    if (levels == 1) return run_last(outside, begin, end);

    const Variable first = f_.variable(ir.CreateURem(begin, steps));
    const Variable left = f_.variable(f_.sub(end, begin));
    std::vector<Variable> digits;
    Val rest = ir.CreateUDiv(begin, steps);
    for (size_t i = levels - 1; i-- > 0;) {
      const Val extent = outer_steps(i);
      digits.insert(digits.begin(), f_.variable(i == 0 ? rest : ir.CreateURem(rest, extent)));
      rest = ir.CreateUDiv(rest, extent);
    }
    f_.repeat([&] {
      Point row = outside;
      for (size_t i = 0; i < digits.size(); ++i)
        row.values[body_.outer[i].variable] = digits[i].get();
      if (spec_.rows > 1) {
        const Loop& rows = body_.outer.end()[-2];
        first_row = step_start(rows, spec_.rows, std::exchange(row.values[rows.variable], nullptr));
      }
      emitter_.emit_available(row);
      const Val from = first.get(), to = f_.min(steps, f_.add(from, left.get()));
      run_last(row, from, to);
      first.set(f_.number(0));
      left.set(f_.sub(left.get(), f_.sub(to, from)));
      Val carry = f_.number(1);
      for (size_t i = digits.size(); i-- > 0;) {
        const Val next = f_.add(digits[i].get(), carry);
        const Val wraps = ir.CreateICmpEQ(next, outer_steps(i));
        digits[i].set(i == 0 ? next : ir.CreateSelect(wraps, f_.number(0), next));
        carry = ir.CreateZExt(wraps, ir.getInt64Ty());
      }
      return ir.CreateICmpSGT(left.get(), f_.number(0));
    });
  }

 private:
  Val step_count(const Loop& loop, int width) {
    return f_.ir.CreateUDiv(f_.add(emitter_.number(loop.extent), f_.number(width - 1)),
                            f_.number(width));
  }

  Val outer_steps(size_t level) {
    return step_count(body_.outer[level], level + 2 == body_.outer.size() ? spec_.rows : 1);
  }

  bool comes_out_even(const Loop& loop, int width) {
    if (spec_.in_place) return true;  // Its caller asks for whole steps only.
    const auto* extent = llvm::dyn_cast<llvm::ConstantInt>(emitter_.number(loop.extent));
    return width == 1 || (extent != nullptr && extent->getSExtValue() % width == 0);
  }

  Val step_start(const Loop& loop, int width, Val step) {
    const Val start = f_.mul(step, f_.number(width));
    if (comes_out_even(loop, width)) return start;
    return f_.min(start, f_.sub(emitter_.number(loop.extent), f_.number(width)));
  }

  void count_up(Val count, bool unrolled, llvm::function_ref<void(Val)> emit) {
    if (!unrolled) return f_.loop(f_.number(0), count, 1, emit);
    for (int64_t i = 0; i < llvm::cast<llvm::ConstantInt>(count)->getSExtValue(); ++i)
      emit(f_.number(i));
  }

  // Whether the inner loops from this one on are a small window of known size.
  bool unrolls_from(size_t level) const {
    int64_t total = cost(body_) * ceil_div(spec_.rows, 2);
    for (size_t i = level; i < body_.inner.size() && total <= 2 * kMostUnrolledCost; ++i) {
      total *= std::min(body_.inner[i].extent, kMostUnrolledCost * 4);
    }
    return !spec_.inner_vectors && total <= 2 * kMostUnrolledCost;
  }

  void emit_whole_row(Point& row) {
    emitter_.emit_available(row);
    const Loop& loop = body_.outer.back();
    const Val steps = step_count(loop, spec_.width);
    const auto* known = llvm::dyn_cast<llvm::ConstantInt>(steps);
    const bool unrolled =
        known != nullptr && known->getSExtValue() * cost(body_) <= kMostUnrolledCost;
    count_up(steps, unrolled, [&](Val step) {
      Point point = row;
      point.values[loop.variable] = step_start(loop, spec_.width, step);
      emit_points({&point, 1});
    });
  }

  // What the rows have in common is computed once.
  void emit_tile(Point& shared, Val first_row) {
    emitter_.emit_available(shared);
    const auto at_row = [&](Val row) {
      Point point = shared;
      point.values[body_.outer.end()[-2].variable] = row;
      return point;
    };
    if (!body_.inner.empty()) {
      std::vector<Point> points;
      for (int i = 0; i < spec_.rows; ++i)
        points.push_back(at_row(f_.add(first_row, f_.number(i))));
      return emit_points(points);
    }
    TransposedBlocks blocks(f_, emitter_, at_row(first_row), spec_.rows);
    const auto emit_row = [&](Val i) {
      Point point = at_row(f_.add(first_row, i));
      blocks.emit_row(point, i);
    };
    // Unrolled, a block never leaves the registers.
    count_up(f_.number(spec_.rows), spec_.rows * cost(body_) <= kMostUnrolledCost, emit_row);
    blocks.flush();
  }

  // The points go through the inner loops together, and LLVM merges the loads that they share.
  void emit_points(std::span<Point> points) {
    for (size_t stage = 0; stage < stages_.stages.size(); ++stage) {
      for (Point& point : points) emitter_.emit_available(point);
      emit_stage(points, stage);
    }
    for (Point& point : points) {
      if (spec_.in_place) {
        for (const Store* store : stages_.row_stores) emitter_.value(point, store->value);
      }
      for (const Store* store : stages_.row_stores) emitter_.store(point, *store);
    }
  }

  DType sum_type(InstrId id) const {
    // LLVM packs and unpacks a vector of bits in each step of a loop.
    if (body_[id].dtype == DType::Bool) return DType::U8;
    const bool wider =
        spec_.sums_in_double && body_[id].op == ScalarOp::Add && body_[id].dtype == DType::F32;
    return wider ? DType::F64 : body_[id].dtype;
  }

  Val neutral(InstrId id, DType dtype) {
    return f_.splat(
        emit_literal(f_, f_.number(identity(body_[id].op, body_[id].dtype).bits), dtype),
        spec_.width);
  }

  Val fold(InstrId id, Val a, Val b) {
    return emit_primitive(f_, body_[id].op, std::array{a, b}, sum_type(id), sum_type(id));
  }

  void emit_stage(std::span<Point> rows, size_t number) {
    const RowStage& stage = stages_.stages[number];
    std::vector<Variable> partials;
    for (size_t row = 0; row < rows.size(); ++row) {
      for (InstrId id : stage.reductions)
        partials.push_back(f_.variable(neutral(id, sum_type(id))));
    }
    const Variable scratch = f_.variable(f_.pointer_argument(offsetof(LoopArguments, scratch)));

    inner_loops({rows.begin(), rows.end()}, 0, [&](std::span<Point> points, Val seen) {
      for (auto partial = partials.begin(); Point& point : points) {
        if (spec_.prefetches) prefetch_next_row(point, number);
        if (stages_.stages.size() == 1) prefetch_streams(point);
        exchange_kept(point, number, scratch, false);
        for (InstrId id : stage.reductions) accumulate(point, id, *partial++, seen);
        for (const Store* store : stage.stores) emitter_.store(point, *store);
        exchange_kept(point, number, scratch, true);
      }
    });

    for (auto partial = partials.begin(); Point& row : rows) {
      for (InstrId id : stage.reductions) {
        Val total = partial++->get();
        for (int half = spec_.width / 2; spec_.inner_vectors && half > 0; half /= 2) {
          total = fold(id, f_.lanes(total, 0, half), f_.lanes(total, half, half));
        }
        if (!emitter_.is_vector(id)) total = f_.ir.CreateExtractElement(total, uint64_t{0});
        row.values[id] = emit_cast(f_, total, sum_type(id), body_[id].dtype);
      }
    }
  }

  // As much as one step reads, from this many elements further on. On Zen 5 a row sum is 20% faster
  // with the first-level cache than with the second.
  void prefetch_step(Val pointer, Val distance, DType dtype) {
    const Val start = f_.ir.CreateGEP(f_.memory_type(dtype), pointer, distance);
    for (int64_t line = 0; line < spec_.width * size_of(dtype); line += 64)
      f_.prefetch(f_.advance(start, line), 1);
  }

  void prefetch_streams(Point& point) {
    for (const Instr& load : body_.instrs) {
      if (load.kind != Instr::Kind::Load || std::ranges::count(spec_.streams, load.slot) == 0)
        continue;
      Val distance = f_.number(kStreamDistance / size_of(load.dtype));
      if (!spec_.inner_vectors) {
        // To the place in the next block of rows that is as far on as this block's work is.
        const Loop &rows = body_.inner.back(), &columns = body_.outer.back();
        const Val height = emitter_.number(rows.extent), length = emitter_.number(columns.extent);
        const Val row = point.values[rows.variable], column = point.values[columns.variable];
        const Val done = f_.add(f_.mul(column, height), f_.mul(row, f_.number(spec_.width)));
        distance = f_.add(f_.sub(f_.mul(f_.sub(height, row), length), column), done);
      }
      prefetch_step(emitter_.pointer(point, load.slot, load.index, load.dtype), distance,
                    load.dtype);
    }
  }

  // The first stage has the memory busy with its own loads. The later ones share out the accesses.
  void prefetch_next_row(Point& point, size_t stage) {
    size_t turn = 0;
    const auto fetch = [&](int32_t slot, const Index& index, DType dtype) {
      const int64_t stride = index.coefficient(body_.outer.back().variable);
      if (stride == 0 || index.coefficient(body_.inner.back().variable) != 1 ||
          !is_affine(body_, index) || 1 + turn++ % (stages_.stages.size() - 1) != stage) {
        return;
      }
      prefetch_step(emitter_.pointer(point, slot, index, dtype), emitter_.number(stride), dtype);
    };
    if (stages_.stages.size() < 2) return;
    for (const Instr& instr : body_.instrs) {
      if (instr.kind == Instr::Kind::Load) fetch(instr.slot, instr.index, instr.dtype);
    }
    for (const Store& store : body_.stores)
      fetch(store.slot, store.index, body_[store.value].dtype);
  }

  // `emit` gets the number of lanes that an earlier step has seen, or null if there never are any.
  void inner_loops(const std::vector<Point>& outside, size_t level,
                   llvm::function_ref<void(std::span<Point>, Val)> emit) {
    const Loop& loop = body_.inner[level];
    const bool is_last = level + 1 == body_.inner.size();
    const int width = is_last && spec_.inner_vectors ? spec_.width : 1;

    count_up(step_count(loop, width), unrolls_from(level), [&](Val step) {
      std::vector<Point> points = outside;
      const Val start = step_start(loop, width, step);
      for (Point& point : points) point.values[loop.variable] = start;
      if (!is_last) return inner_loops(points, level + 1, emit);
      if (comes_out_even(loop, width)) return emit(points, nullptr);
      emit(points,
           f_.ir.CreateTrunc(f_.sub(f_.mul(step, f_.number(width)), start), f_.ir.getInt32Ty()));
    });
  }

  void accumulate(Point& point, InstrId id, const Variable& partial, Val seen) {
    const Instr& reduce = body_[id];
    const Instr& element = body_[reduce.operands[0]];
    const Val before = partial.get();
    if (reduce.op == ScalarOp::Add && element.is_apply(ScalarOp::Mul) &&
        sum_type(id) == reduce.dtype) {
      const Val a = emitter_.vector(point, element.operands[0]);
      partial.set(emit_mul_add(f_, a, emitter_.vector(point, element.operands[1]), before));
    } else {
      const Val term = emitter_.vector(point, reduce.operands[0]);
      partial.set(fold(id, emit_cast(f_, term, reduce.dtype, sum_type(id)), before));
    }
    if (seen == nullptr || reduce.op == ScalarOp::Min || reduce.op == ScalarOp::Max) return;
    // Only a row's last step pays for the mask. The fence keeps LLVM from making this a select.
    f_.when(f_.ir.CreateIsNotNull(seen), [&] {
      f_.forget_memory();
      const Val fresh = f_.ir.CreateICmpSGE(f_.lane_numbers(f_.ir.getInt32Ty(), spec_.width),
                                            f_.splat(seen, spec_.width));
      partial.set(f_.ir.CreateSelect(fresh, partial.get(), before));
    });
  }

  // Loads what earlier stages kept, or stores what this one keeps and moves on to the next step.
  void exchange_kept(Point& point, size_t stage, const Variable& scratch, bool storing) {
    Val place = scratch.get();
    for (const KeptValue& kept : stages_.kept) {
      const DType dtype = body_[kept.id].dtype;
      if (storing && kept.stage == stage) f_.store(emitter_.value(point, kept.id), place);
      if (!storing && kept.stage < stage) {
        point.values[kept.id] = f_.load(
            emitter_.is_vector(kept.id) ? f_.vector(dtype, spec_.width) : f_.type(dtype), place);
      }
      place = f_.advance(place, spec_.width * size_of(dtype));
    }
    if (storing) scratch.set(place);
  }

  FunctionBuilder& f_;
  const LoopSpec& spec_;
  BodyEmitter emitter_;
  const Body& body_;
  RowStages stages_;
};

void generate_rectangle(FunctionBuilder& f, const RectangleSpec& spec) {
  BodyEmitter emitter(f, spec.body, false, offsetof(RectangleArguments, bindings));
  const auto sum = std::ranges::find(emitter.body.instrs, Instr::Kind::Sum, &Instr::kind);
  Point outside = emitter.start(1);
  emitter.emit_available(outside);
  const Val first_row = f.integer_argument(offsetof(RectangleArguments, row));
  const Val first_column = f.integer_argument(offsetof(RectangleArguments, column));
  const Val columns = f.integer_argument(offsetof(RectangleArguments, columns));
  const Val sums = f.pointer_argument(offsetof(RectangleArguments, sums));
  const Val stride = f.integer_argument(offsetof(RectangleArguments, sums_stride));

  f.loop(f.number(0), f.integer_argument(offsetof(RectangleArguments, rows)), 1, [&](Val i) {
    Point point = outside;
    const Val row = point.values[emitter.body.outer[0].variable] = f.add(first_row, i);
    emitter.emit_available(point);
    Val done = f.number(0);
    for (int width : spec.widths) {
      const bool is_last = width == spec.widths.back();
      const Val end = is_last ? columns : f.ir.CreateAnd(columns, f.number(-width));
      point.width = width;
      f.loop(done, end, width, [&](Val j) {
        if (is_last) j = f.min(j, f.sub(columns, f.number(width)));
        Val value = nullptr;
        if (sum != emitter.body.instrs.end()) {
          value = f.read(f.vector(sum->dtype, width),
                         f.ir.CreateGEP(f.type(sum->dtype), f.advance(sums, f.mul(i, stride)), j));
        }
        emitter.finish(point, row, f.add(first_column, j), value);
      });
      done = end;
    }
  });
}

}  // namespace

Function<LoopArguments> loop_function(Jit& jit, const LoopSpec& spec) {
  const std::string key =
      text("loops ", spec.inner_vectors, spec.sums_in_double, spec.keeps_rows, spec.prefetches,
           spec.in_place, spec.whole_rows, Listed{spec.streams}, ' ', spec.width, 'x', spec.rows,
           ' ', spec.body);
  return Function<LoopArguments>(jit.request(key, [spec](FunctionBuilder& f) {
    f.inputs_change = spec.in_place;
    LoopGenerator(f, spec).generate();
  }));
}

int64_t kept_bytes_per_step(const LoopSpec& spec) {
  if (!spec.keeps_rows) return 0;
  const Body body = expand_math(spec.body.body);
  int64_t bytes = 0;
  for (const KeptValue& kept : plan_row_stages(body, true).kept)
    bytes += spec.width * size_of(body[kept.id].dtype);
  return bytes;
}

Function<RectangleArguments> rectangle_function(Jit& jit, const RectangleSpec& spec) {
  const std::string key =
      text("rectangle ", Listed{{spec.widths.begin(), spec.widths.end()}}, spec.body);
  return Function<RectangleArguments>(
      jit.request(key, [spec](FunctionBuilder& f) { generate_rectangle(f, spec); }));
}

}  // namespace glow::cpu
