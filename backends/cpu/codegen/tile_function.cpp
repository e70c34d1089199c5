// The two generators that keep a tile of sums in registers.
#include "backends/cpu/codegen/body_emitter.h"
#include "backends/cpu/codegen/integer_run.h"
#include "backends/cpu/codegen/narrow_panels.h"
#include "backends/cpu/codegen/primitives.h"
#include "torch_glow/ir/error.h"

namespace glow::cpu {
namespace {

constexpr int kUnroll = 4;

Val read_widened(FunctionBuilder& f, Val pointer, DType dtype, int width) {
  return emit_cast(f, f.load(f.vector(dtype, width), pointer), dtype, widened_type(dtype));
}

class TileGenerator {
 public:
  TileGenerator(FunctionBuilder& f, const TileSpec& spec)
      : f_(f),
        spec_(spec),
        dtype_(sum_type(spec.weights)),
        lanes_(f.target.lanes(dtype_)),
        vectors_(spec.quarters > 0 ? spec.quarters : 2 * spec.panels),
        prefetch_rows_(spec.weights == DType::I8 && f.target.vector_bytes < 64 ? 4 : 2) {}

  void generate() {
    f_.loop(f_.number(0), integer(offsetof(TileArguments, row_tiles)), 1, [&](Val down) {
      row_tile_ = down;
      generate_row_of_tiles();
    });
  }

 private:
  // Each row's sums, in the order of their columns. The last may be half a vector.
  using Results = std::vector<std::vector<Variable>>;

  Val integer(size_t offset) { return f_.integer_argument(offset); }
  Val first_row() { return f_.mul(row_tile_, f_.number(spec_.rows)); }

  void generate_row_of_tiles() {
    f_.loop(f_.number(0), integer(offsetof(TileArguments, tiles)), 1, [&](Val tile) {
      const Val first_column = f_.mul(tile, f_.number(int64_t{2} * spec_.panels * lanes_));
      sums_.clear();
      // The registers then hold sums of 16 bits.
      const bool in_memory = !is_float(dtype_) && f_.target.integer_dot == IntegerDot::Pairs;
      for (int i = 0; i < spec_.rows * vectors_; ++i)
        sums_.push_back(f_.zeroed(f_.vector(dtype_, lanes_), in_memory));
      spare_sums_.clear();
      const bool few =
          is_float(dtype_) && (spec_.quarters == 1 || (spec_.rows <= 2 && sums_.size() <= 4));
      while (few && spare_sums_.size() < sums_.size())
        spare_sums_.push_back(f_.zeroed(f_.vector(dtype_, lanes_)));
      multiply(tile);
      for (size_t i = 0; i < spare_sums_.size(); ++i)
        sums_[i].set(f_.ir.CreateFAdd(sums_[i].get(), spare_sums_[i].get()));
      const Results results = collect();
      // Adding the earlier blocks' sums last keeps each chain of roundings as short as a block.
      f_.when(f_.ir.CreateIsNotNull(integer(offsetof(TileArguments, resume))), [&] {
        for_each_stored_sum(results, first_column, [&](const Variable& sum, Val place) {
          const Val own = sum.get();
          const std::array parts{own, f_.load(own->getType(), place)};
          sum.set(emit_primitive(f_, ScalarOp::Add, parts, dtype_, dtype_));
        });
      });
      if (spec_.epilogue) return finish(results, *spec_.epilogue, first_column);
      for_each_stored_sum(results, first_column,
                          [&](const Variable& sum, Val place) { f_.store(sum.get(), place); });
    });
  }

  Results collect() {
    Results results(spec_.rows);
    for (size_t r = 0; r < results.size(); ++r) {
      const auto row = std::span(sums_).subspan(r * vectors_, vectors_);
      if (spec_.quarters == 0) {
        results[r].assign(row.begin(), row.end());
      } else {
        for (Val sum : column_sums(f_, dtype_, row)) results[r].push_back(f_.variable(sum));
      }
    }
    return results;
  }

  void for_each_stored_sum(const Results& results, Val first_column,
                           llvm::function_ref<void(const Variable&, Val)> visit) {
    Val row = f_.ir.CreateGEP(f_.type(dtype_), f_.pointer_argument(offsetof(TileArguments, sums)),
                              first_column);
    row = f_.advance(row, f_.mul(first_row(), integer(offsetof(TileArguments, sums_stride))));
    for (const std::vector<Variable>& sums : results) {
      for (int64_t v = 0; v < std::ssize(sums); ++v)
        visit(sums[v], f_.advance(row, v * f_.target.vector_bytes));
      row = f_.advance(row, integer(offsetof(TileArguments, sums_stride)));
    }
  }

  void multiply(Val tile) {
    auto& ir = f_.ir;
    const Val panel_stride = integer(offsetof(TileArguments, panel_stride));
    const Val start = f_.advance(f_.pointer_argument(offsetof(TileArguments, b)),
                                 f_.mul(f_.mul(tile, f_.number(spec_.panels)), panel_stride));
    const Variable b = f_.variable(start);
    const Variable ahead = f_.variable(f_.advance(
        start, f_.add(integer(offsetof(TileArguments, prefetch_offset)),
                      f_.mul(row_tile_, integer(offsetof(TileArguments, prefetch_stride))))));
    const Variable table = f_.variable(
        ir.CreateGEP(ir.getPtrTy(), f_.pointer_argument(offsetof(TileArguments, a)), first_row()));
    const Variable blocks = f_.variable(integer(offsetof(TileArguments, blocks)));
    const Val odd = spec_.form.bf16_pairs ? integer(offsetof(TileArguments, odd)) : f_.number(0);
    const Val depth = f_.sub(integer(offsetof(TileArguments, depth)), odd);
    const int64_t element = size_of(dtype_), together = spec_.quarters > 0 ? 2 : 1;
    const Val unrolled = ir.CreateAnd(depth, f_.number(-kUnroll));

    f_.repeat([&] {
      std::vector<Val> rows(spec_.rows);
      for (int r = 0; r < (spec_.form.strided_a ? 1 : spec_.rows); ++r) {
        rows[r] = f_.advance(f_.load(ir.getPtrTy(), f_.advance(table.get(), int64_t{8} * r)),
                             integer(offsetof(TileArguments, a_offset)));
      }
      if (spec_.form.strided_a) column_of_a_ = f_.variable(rows[0]);
      f_.loop(f_.number(0), unrolled, kUnroll, [&](Val k) {
        if (!is_float(dtype_)) return integer_steps(rows, k, b, ahead, panel_stride);
        for (int64_t u = 0; u < kUnroll; u += together) {
          if (u % prefetch_rows_ == 0 && !spec_.form.strided_b) prefetch(ahead, panel_stride);
          step(rows, f_.add(k, f_.number(u)), together * element, b, panel_stride);
          if (!spare_sums_.empty()) std::swap(sums_, spare_sums_);
        }
      });
      if (is_float(dtype_)) {
        const Val whole = ir.CreateAnd(depth, f_.number(-together));
        f_.loop(unrolled, whole, together,
                [&](Val k) { step(rows, k, together * element, b, panel_stride); });
        if (together > 1)
          f_.when(ir.CreateICmpNE(whole, depth),
                  [&] { step(rows, whole, element, b, panel_stride); });
      }
      if (spec_.form.bf16_pairs)
        f_.when(ir.CreateIsNotNull(odd), [&] { step(rows, depth, element / 2, b, panel_stride); });
      table.set(f_.advance(table.get(), integer(offsetof(TileArguments, a_stride))));
      blocks.set(f_.sub(blocks.get(), f_.number(1)));
      return ir.CreateIsNotNull(blocks.get());
    });
  }

  void prefetch(const Variable& ahead, Val panel_stride) {
    const int64_t bytes = most_prefetch_step(row_bytes());
    for (int panel = 0; panel < spec_.panels; ++panel) {
      const Val start = f_.advance(ahead.get(), f_.mul(panel_stride, f_.number(panel)));
      for (int64_t line = 0; line < bytes; line += 64)
        f_.prefetch(f_.advance(start, line), weights_level(f_.target));
    }
    const Val step = integer(offsetof(TileArguments, prefetch_step));
    ahead.set(f_.advance(ahead.get(), f_.mul(step, f_.number(prefetch_rows_ / 2))));
  }

  void integer_steps(std::vector<Val> rows, Val k, const Variable& b, const Variable& ahead,
                     Val panel_stride) {
    for (Val& row : rows) row = f_.ir.CreateGEP(f_.type(dtype_), row, k);
    std::vector<Val> panels(spec_.panels);
    for (int i = 0; i < spec_.panels; ++i)
      panels[i] = f_.advance(b.get(), f_.mul(panel_stride, f_.number(i)));
    for (int u = 0; u < kUnroll; u += 2) prefetch(ahead, panel_stride);
    add_integer_run(f_, rows, panels, spec_.quarters, integer(offsetof(TileArguments, bounds)),
                    sums_);
    b.set(f_.advance(b.get(), kUnroll * f_.target.panel_bytes()));
  }

  int64_t row_bytes() const { return int64_t{2} * lanes_ * size_of(spec_.weights); }
  Val step_of_b() {
    return spec_.form.strided_b ? integer(offsetof(TileArguments, b_step)) : f_.number(row_bytes());
  }

  // Takes `bytes` of each row: an element, or two for a narrow panel, or half a pair.
  void step(const std::vector<Val>& rows, Val k, int64_t bytes, const Variable& b,
            Val panel_stride) {
    const int64_t depth = ceil_div(bytes, size_of(dtype_));
    std::vector<Val> left(spec_.rows), right(vectors_);
    for_each_tile_place(spec_.rows, vectors_, [&](int64_t r, int64_t v) {
      if (right[v] == nullptr) right[v] = vector_of_b(b.get(), panel_stride, v, bytes);
      if (left[r] == nullptr) {
        left[r] = vector_of_a(column_of_a_ ? f_.advance(column_of_a_->get(), r * size_of(dtype_))
                                           : f_.ir.CreateGEP(f_.type(dtype_), rows[r], k),
                              bytes);
      }
      const Variable& sum = sums_[r * vectors_ + v];
      sum.set(
          (spec_.form.bf16_pairs ? emit_bf16_dot : emit_mul_add)(f_, left[r], right[v], sum.get()));
    });
    if (column_of_a_)
      column_of_a_->set(f_.advance(column_of_a_->get(), integer(offsetof(TileArguments, a_step))));
    b.set(f_.advance(b.get(), f_.mul(step_of_b(), f_.number(depth))));
  }

  Val vector_of_a(Val place, int64_t bytes) {
    if (spec_.quarters > 0) return repeated_pair(f_, dtype_, place, bytes);
    if (bytes == size_of(dtype_)) return f_.splat(f_.load(f_.type(dtype_), place), lanes_);
    return f_.splat(f_.ir.CreateZExt(f_.load(f_.type(DType::BF16), place), f_.ir.getInt32Ty()),
                    lanes_);
  }

  Val joined_pairs(Val row, int64_t half, bool is_odd) {
    llvm::Type* type = f_.vector(DType::BF16, 2 * lanes_);
    const Val first = f_.load(type, row);
    const Val second = is_odd ? llvm::Constant::getNullValue(type)
                              : f_.load(type, f_.advance(row, f_.ir.CreateAShr(step_of_b(), 1)));
    return f_.ir.CreateBitCast(emit_zip(f_, first, second, int64_t{2} * lanes_, half),
                               f_.vector(dtype_, lanes_));
  }

  Val vector_of_b(Val b, Val panel_stride, int64_t v, int64_t bytes) {
    const auto read = [&](Val row, int64_t column, int width) {
      if (spec_.form.split_pairs)
        return f_.lanes(joined_pairs(row, column / lanes_, bytes < 4),
                        static_cast<int>(column % lanes_), width);
      return read_widened(f_, f_.advance(row, column * size_of(spec_.weights)), spec_.weights,
                          width);
    };
    if (spec_.quarters == 0)
      return read(f_.advance(b, f_.mul(panel_stride, f_.number(v / 2))), v % 2 * lanes_, lanes_);
    return zipped_rows(f_, dtype_, spec_.quarters, v,
                       [&](int row, int64_t column, int width) -> Val {
                         if (row * size_of(dtype_) >= bytes)
                           return llvm::Constant::getNullValue(f_.vector(dtype_, width));
                         return read(row == 0 ? b : f_.advance(b, step_of_b()), column, width);
                       });
  }

  void finish(const Results& results, const BodySpec& epilogue, Val first_column) {
    BodyEmitter emitter(f_, epilogue, false, offsetof(TileArguments, bindings));
    const Val row = f_.add(integer(offsetof(TileArguments, row)), first_row());
    const Val column = f_.add(integer(offsetof(TileArguments, column)), first_column);
    for (int r = 0; r < spec_.rows; ++r) {
      for (int64_t v = 0; v < std::ssize(results[r]); ++v) {
        const int width = 2 * v + 1 == spec_.quarters ? lanes_ / 2 : lanes_;
        emitter.finish(emitter.start(width), f_.add(row, f_.number(r)),
                       f_.add(column, f_.number(v * lanes_)), results[r][v].get());
      }
    }
  }

  FunctionBuilder& f_;
  const TileSpec& spec_;
  DType dtype_;
  int lanes_, vectors_;
  int prefetch_rows_;  // Rows of codes are so short that every other prefetch would repeat a line.
  Val row_tile_ = nullptr;
  std::vector<Variable> sums_;
  // Where there are too few sums to cover their latency, every other step adds to these.
  std::vector<Variable> spare_sums_;
  std::optional<Variable> column_of_a_;  // Where a strided A has got to.
};

// In each lane, channel `member` of that lane's group.
Val read_members(FunctionBuilder& f, const DepthwiseSpec& spec, Val pixel, Val member) {
  if (spec.group == 1) return read_widened(f, pixel, spec.input, spec.width);
  if (spec.group == spec.width) {
    const Val one =
        read_widened(f, f.ir.CreateGEP(f.type(spec.input), pixel, member), spec.input, 1);
    return f.lanes(one, 0, spec.width);
  }
  const auto fixed = static_cast<int>(llvm::cast<llvm::ConstantInt>(member)->getSExtValue());
  std::vector<int> picks(spec.width);
  for (int lane = 0; lane < spec.width; ++lane)
    picks[lane] = lane / spec.group * spec.group + fixed;
  return f.ir.CreateShuffleVector(read_widened(f, pixel, spec.input, spec.width), picks);
}

// Each input column is loaded once, and added into every pixel whose window holds it.
void add_depthwise_row(FunctionBuilder& f, const DepthwiseSpec& spec, Val input, Val weights,
                       Val member, const std::vector<Variable>& sums) {
  const Val pixel_stride = f.integer_argument(offsetof(DepthwiseArguments, pixel_stride));
  const Val member_stride = f.mul(f.integer_argument(offsetof(DepthwiseArguments, channels)),
                                  f.number(size_of(spec.weights)));
  const Val tap_stride = f.mul(member_stride, f.number(spec.group));
  weights = f.advance(weights, f.mul(member, member_stride));
  std::vector<Val> taps(spec.window);
  for (Val& tap : taps) {
    tap = read_widened(f, weights, spec.weights, spec.width);
    weights = f.advance(weights, tap_stride);
  }
  for (int64_t column = spec.first; column < spec.end; ++column) {
    Val pixel = nullptr;
    for (int64_t i = 0; i < spec.pixels; ++i) {
      const int64_t distance = column - i * spec.stride;
      if (distance < 0 || distance % spec.dilation != 0 || distance / spec.dilation >= spec.window)
        continue;
      if (pixel == nullptr) pixel = read_members(f, spec, input, member);
      sums[i].set(emit_mul_add(f, pixel, taps[distance / spec.dilation], sums[i].get()));
    }
    input = f.advance(input, pixel_stride);
  }
}

void generate_depthwise(FunctionBuilder& f, const DepthwiseSpec& spec) {
  const DType dtype = widened_type(spec.weights);
  BodyEmitter emitter(f, spec.epilogue, false, offsetof(DepthwiseArguments, bindings));
  const auto integer = [&](size_t offset) { return f.integer_argument(offset); };
  const Val end = integer(offsetof(DepthwiseArguments, end_channel));
  const Val rows = f.pointer_argument(offsetof(DepthwiseArguments, rows));

  f.loop(f.number(0), integer(offsetof(DepthwiseArguments, tiles)), 1, [&](Val tile) {
    const Val pixel = f.mul(tile, f.number(spec.pixels));
    const Val offset = f.add(integer(offsetof(DepthwiseArguments, input_offset)),
                             f.mul(f.mul(pixel, f.number(spec.stride)),
                                   integer(offsetof(DepthwiseArguments, pixel_stride))));
    f.loop(integer(offsetof(DepthwiseArguments, first_channel)), end, spec.width, [&](Val next) {
      const Val channel = f.min(next, f.sub(end, f.number(spec.width)));
      std::vector<Variable> sums;
      for (int64_t i = 0; i < spec.pixels; ++i)
        sums.push_back(f.zeroed(f.vector(dtype, spec.width)));
      f.loop(f.number(0), integer(offsetof(DepthwiseArguments, row_count)), 1, [&](Val i) {
        const Val row = f.advance(rows, f.mul(i, f.number(sizeof(DepthwiseRow))));
        const Val input =
            f.load(f.ir.getPtrTy(), f.advance(row, f.number(offsetof(DepthwiseRow, input))));
        const Val weights =
            f.load(f.ir.getPtrTy(), f.advance(row, offsetof(DepthwiseRow, weights)));
        const auto add_member = [&](Val member) {
          add_depthwise_row(f, spec,
                            f.ir.CreateGEP(f.type(spec.input), f.advance(input, offset), channel),
                            f.ir.CreateGEP(f.type(spec.weights), weights, channel), member, sums);
        };
        if (spec.group == spec.width)
          return f.loop(f.number(0), f.number(spec.group), 1, add_member);
        for (int member = 0; member < spec.group; ++member) {
          add_member(f.number(member));
          // Or else LLVM keeps every column for the next member, in registers that it lacks.
          if (spec.group > 1) f.forget_memory();
        }
      });
      const Val row = f.add(integer(offsetof(DepthwiseArguments, row)), pixel);
      for (int64_t i = 0; i < spec.pixels; ++i) {
        emitter.finish(emitter.start(spec.width), f.add(row, f.number(i)), channel, sums[i].get());
      }
    });
  });
}

}  // namespace

Function<TileArguments> tile_function(Jit& jit, const TileSpec& spec) {
  const std::string key =
      text("tile ", spec.weights, ' ', spec.rows, 'x', spec.panels, ' ', spec.form.strided_a,
           spec.form.strided_b, spec.form.bf16_pairs, spec.form.split_pairs, spec.quarters,
           spec.epilogue ? text(*spec.epilogue) : "");
  return Function<TileArguments>(
      jit.request(key, [spec](FunctionBuilder& f) { TileGenerator(f, spec).generate(); }));
}

Function<DepthwiseArguments> depthwise_function(Jit& jit, const DepthwiseSpec& spec) {
  const Shape geometry{spec.group,  spec.width,    spec.pixels, spec.window,
                       spec.stride, spec.dilation, spec.first,  spec.end};
  const std::string key =
      text("depthwise ", spec.input, spec.weights, Listed{geometry}, spec.epilogue);
  return Function<DepthwiseArguments>(
      jit.request(key, [spec](FunctionBuilder& f) { generate_depthwise(f, spec); }));
}

}  // namespace glow::cpu
