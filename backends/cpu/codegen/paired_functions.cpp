// Winograd's inner product trades a multiplication for two additions:
//
//   a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
//
// The last two terms, the surplus, belong to a row alone and to a column alone. Half of the depth
// is paired, which loads the adders and the multipliers about evenly. Every other pair uses
// differences, which turns its surplus round, so that sums of positive rows do not swell.
// steps/paired_products.h says when no digits are lost.
#include "backends/cpu/codegen/functions.h"
#include "backends/cpu/codegen/primitives.h"
#include "torch_glow/ir/error.h"

namespace glow::cpu {
namespace {

// The sign of the surplus of the pair that starts at each place of the period; 0 where none does.
constexpr std::array<float, kPairedPeriod> kSigns{1, 0, 0, 0, -1, 0, 0, 0};
constexpr int64_t kPeriodBytes = int64_t{4} * kPairedPeriod;

void add_product(FunctionBuilder& f, const Variable& sum, Val a, Val b, float sign = 1) {
  sum.set(emit_mul_add(f, sign < 0 ? f.ir.CreateFNeg(a) : a, b, sum.get()));
}

Val element(FunctionBuilder& f, Val row, Val k) {
  return f.ir.CreateGEP(f.ir.getFloatTy(), row, k);
}

// Of a tile's first row, for a step of `walk` below.
Val scaled_element(FunctionBuilder& f, int height, Val tile, Val k, int width) {
  const Val start = width == 1 ? f.ir.CreateAnd(k, f.number(-kPairedPeriod)) : k;
  const Val period =
      element(f, f.advance(tile, sizeof(PairedTile)), f.mul(start, f.number(height)));
  return width == 1 ? element(f, period, f.sub(k, start)) : period;
}

// Calls `visit` for each period of the depth, and then for each element that is left.
void walk(FunctionBuilder& f, Val depth, llvm::function_ref<void(Val k, int width)> visit) {
  const Val whole = f.ir.CreateAnd(depth, f.number(-kPairedPeriod));
  f.loop(f.number(0), whole, kPairedPeriod, [&](Val k) { visit(k, kPairedPeriod); });
  f.loop(whole, depth, 1, [&](Val k) { visit(k, 1); });
}

Val magnitude(FunctionBuilder& f, Val x) {
  return f.ir.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, x);
}

// Element `i` of an array of 4-byte members, which is `offset` bytes into a struct.
Val member(FunctionBuilder& f, Val start, size_t offset, int64_t i) {
  return f.advance(start, f.number(static_cast<int64_t>(offset) + 4 * i));
}

// `k` counts through all blocks.
void for_each_row_vector(FunctionBuilder& f, int height,
                         llvm::function_ref<void(int row, Val k, Val x, int width)> visit) {
  using Arguments = PairedRowsArguments;
  const Val depth = f.integer_argument(offsetof(Arguments, depth));
  f.loop(f.number(0), f.integer_argument(offsetof(Arguments, blocks)), 1, [&](Val block) {
    const Val table = f.advance(f.pointer_argument(offsetof(Arguments, a)),
                                f.mul(block, f.integer_argument(offsetof(Arguments, a_stride))));
    std::array<Val, kMostPairedRows> rows{};
    for (int r = 0; r < height; ++r) {
      rows[r] = f.advance(f.load(f.ir.getPtrTy(), f.advance(table, int64_t{8} * r)),
                          f.integer_argument(offsetof(Arguments, a_offset)));
    }
    walk(f, depth, [&](Val k, int width) {
      for (int r = 0; r < height; ++r) {
        visit(r, f.add(f.mul(block, depth), k),
              f.load(f.vector(DType::F32, width), element(f, rows[r], k)), width);
      }
    });
  });
}

void generate_measure_rows(FunctionBuilder& f, int height) {
  auto& ir = f.ir;
  llvm::Type *period = f.vector(DType::F32, kPairedPeriod),
             *integers = f.vector(DType::I32, kPairedPeriod);
  std::vector<Variable> squares, magnitudes, bits;
  for (int r = 0; r < height; ++r) {
    squares.push_back(f.zeroed(period));
    magnitudes.push_back(f.zeroed(period));
    bits.push_back(f.zeroed(integers));
  }
  for_each_row_vector(f, height, [&](int r, Val, Val x, int width) {
    if (width == 1) {
      x = ir.CreateInsertElement(llvm::Constant::getNullValue(period),
                                 ir.CreateExtractElement(x, uint64_t{0}), uint64_t{0});
    }
    add_product(f, squares[r], x, x);
    magnitudes[r].set(ir.CreateFAdd(magnitudes[r].get(), magnitude(f, x)));
    bits[r].set(ir.CreateOr(bits[r].get(), ir.CreateBitCast(x, integers)));
  });
  const Val rows = f.pointer_argument(offsetof(PairedRowsArguments, rows));
  for (int r = 0; r < height; ++r) {
    f.store(emit_sum_of_lanes(f, squares[r].get()),
            member(f, rows, offsetof(PairedRows, squares), r));
    f.store(emit_sum_of_lanes(f, magnitudes[r].get()),
            member(f, rows, offsetof(PairedRows, magnitudes), r));
    f.store(ir.CreateOrReduce(bits[r].get()), member(f, rows, offsetof(PairedRows, bits), r));
  }
}

void generate_scale_rows(FunctionBuilder& f, int height) {
  auto& ir = f.ir;
  const Val rows = f.pointer_argument(offsetof(PairedRowsArguments, rows));
  const Val tile = f.pointer_argument(offsetof(PairedRowsArguments, tile));
  std::vector<Variable> neighbours;
  std::array<Val, kMostPairedRows> scales{};
  for (int r = 0; r < height; ++r) {
    neighbours.push_back(f.zeroed(f.vector(DType::F32, kPairedPeriod)));
    scales[r] = f.splat(f.load(ir.getFloatTy(), member(f, rows, offsetof(PairedRows, scales), r)),
                        kPairedPeriod);
  }
  for_each_row_vector(f, height, [&](int r, Val k, Val x, int width) {
    x = ir.CreateFMul(x, f.lanes(scales[r], 0, width));
    f.store(x, f.advance(scaled_element(f, height, tile, k, width), r * kPeriodBytes));
    if (width > 1)
      add_product(f, neighbours[r], x, ir.CreateShuffleVector(x, {1, 0, 3, 2, 5, 4, 7, 6}));
  });
  for (int r = 0; r < height; ++r) {
    const Val added = ir.CreateExtractElement(neighbours[r].get(), uint64_t{0});
    f.store(ir.CreateFSub(added, ir.CreateExtractElement(neighbours[r].get(), kPairedPeriod / 2)),
            member(f, tile, offsetof(PairedTile, surplus), r));
  }
}

// The two vectors of row `k` + `ahead` of a panel.
std::array<Val, 2> panel_row(FunctionBuilder& f, Val panel, Val k, int ahead) {
  const int64_t bytes = f.target.panel_bytes();
  const Val row = f.advance(f.advance(panel, f.mul(k, f.number(bytes))), ahead * bytes);
  llvm::Type* type = f.vector(DType::F32, f.target.lanes(DType::F32));
  const Val first = f.load(type, row);
  return {first, f.load(type, f.advance(row, bytes / 2))};
}

std::array<Val, 2> widened_row(FunctionBuilder& f, DType weights, Val k, int i) {
  const Val b = f.pointer_argument(offsetof(PairedColumnsArguments, b));
  if (weights == DType::F32) return panel_row(f, b, k, i);
  const int lanes = f.target.lanes(DType::F32);
  const Val start = f.mul(k, f.number(int64_t{2} * lanes));
  const Val from = f.ir.CreateGEP(f.type(weights), b, start);
  const Val into = element(f, f.pointer_argument(offsetof(PairedColumnsArguments, widened)), start);
  std::array<Val, 2> row{};
  for (int v = 0; v < 2; ++v) {
    const int64_t place = int64_t{2 * i + v} * lanes;
    const Val narrow = f.load(f.vector(weights, lanes), f.advance(from, place * size_of(weights)));
    row[v] = emit_cast(f, narrow, weights, DType::F32);
    f.store(row[v], f.advance(into, 4 * place));
  }
  return row;
}

void generate_columns(FunctionBuilder& f, DType weights) {
  using Arguments = PairedColumnsArguments;
  auto& ir = f.ir;
  const int lanes = f.target.lanes(DType::F32);
  llvm::Type *type = f.vector(DType::F32, lanes), *integers = f.vector(DType::I32, lanes);
  const Val zero = llvm::Constant::getNullValue(type);
  // Several chains for each vector hide the latency.
  constexpr int kChains = 2;
  const Val bound = f.splat(f.float_argument(offsetof(Arguments, tiny)), lanes);
  std::vector<Variable> squares, surplus, tiny, bits;
  for (int v = 0; v < 2; ++v) {
    for (int i = 0; i < kChains; ++i) squares.push_back(f.zeroed(type));
    surplus.push_back(f.zeroed(type));
    tiny.push_back(f.zeroed(integers));
    bits.push_back(f.zeroed(integers));
  }
  walk(f, f.integer_argument(offsetof(Arguments, depth)), [&](Val k, int width) {
    std::array<Val, 2> before{};
    for (int i = 0; i < width; ++i) {
      const auto row = widened_row(f, weights, k, i);
      for (int v = 0; v < 2; ++v) {
        add_product(f, squares[v * kChains + i % kChains], row[v], row[v]);
        if (weights != DType::I8) {
          const Val is_tiny = ir.CreateFCmpOLT(magnitude(f, row[v]), bound);
          tiny[v].set(f.pinned(f.sub(tiny[v].get(), ir.CreateSExt(is_tiny, integers))));
        }
        if (i == 0) bits[v].set(ir.CreateOr(bits[v].get(), ir.CreateBitCast(row[v], integers)));
        if (i > 0 && kSigns[i - 1] != 0)
          add_product(f, surplus[v], before[v], row[v], kSigns[i - 1]);
      }
      before = row;
    }
  });
  for (int v = 0; v < 2; ++v) {
    Val total = zero;
    for (int i = 0; i < kChains; ++i) total = ir.CreateFAdd(total, squares[v * kChains + i].get());
    const auto place = [&](size_t offset) {
      return member(f, f.pointer_argument(offsetof(Arguments, columns)), offset,
                    int64_t{v} * lanes);
    };
    f.store(surplus[v].get(), place(offsetof(PairedColumns, surplus)));
    f.store(total, place(offsetof(PairedColumns, squares)));
    f.store(tiny[v].get(), place(offsetof(PairedColumns, tiny)));
    f.store(bits[v].get(), place(offsetof(PairedColumns, bits)));
  }
}

class ProductGenerator {
 public:
  using Arguments = PairedArguments;

  ProductGenerator(FunctionBuilder& f, int height)
      : f_(f),
        rows_(height),
        lanes_(f.target.lanes(DType::F32)),
        type_(f.vector(DType::F32, lanes_)) {}

  void generate() {
    const Variable ahead = f_.variable(pointer(offsetof(Arguments, prefetch)));
    f_.loop(f_.number(0), integer(offsetof(Arguments, tiles)), 1, [&](Val index) {
      const Val tile = f_.advance(pointer(offsetof(Arguments, first)),
                                  f_.mul(index, integer(offsetof(Arguments, tile_bytes))));
      multiply(tile, ahead);
      const Val sound =
          f_.advance(pointer(offsetof(Arguments, sound)), f_.mul(index, f_.number(rows_)));
      for (int r = 0; r < rows_; ++r) finish_row(tile, r, f_.advance(sound, f_.number(r)));
    });
  }

 private:
  Val integer(size_t offset) { return f_.integer_argument(offset); }
  Val pointer(size_t offset) { return f_.pointer_argument(offset); }
  Val broadcast(Val place) { return f_.splat(f_.load(f_.ir.getFloatTy(), place), lanes_); }

  // Everything is pinned: on Zen 3, LLVM's own order and its indexed addresses are 10% slower.
  void multiply(Val tile, const Variable& ahead) {
    for (int i = 0; i < 2 * rows_; ++i) sums_.push_back(f_.zeroed(type_));
    const Val prefetch_step = integer(offsetof(Arguments, prefetch_step));
    const Variable a = f_.variable(f_.advance(tile, sizeof(PairedTile)));
    const Variable b = f_.variable(pointer(offsetof(Arguments, b)));
    walk(f_, integer(offsetof(Arguments, depth)), [&](Val, int width) {
      for (int i = 0; i < width; ++i) {
        const float sign = width == 1 ? 0 : kSigns[i];
        step(f_.advance(a.get(), int64_t{4} * i), f_.advance(b.get(), i * f_.target.panel_bytes()),
             sign);
        if (sign != 0) ++i;
      }
      a.set(f_.pinned(f_.advance(a.get(), width == 1 ? 4 : rows_ * kPeriodBytes)));
      b.set(f_.pinned(f_.advance(b.get(), width * f_.target.panel_bytes())));
      if (width == 1) return;
      for (int64_t line = 0; line < paired_prefetches(f_.target); ++line)
        f_.prefetch(f_.advance(ahead.get(), 64 * line));
      ahead.set(f_.advance(ahead.get(), prefetch_step));
    });
  }

  // A pair of products, or with a sign of 0 a single one.
  void step(Val a, Val b, float sign) {
    const int depth = sign == 0 ? 1 : 2;
    std::array<Val, 4> columns{};
    for (int i = 0; i < 2 * depth; ++i)
      columns[i] = f_.pinned(f_.load(type_, f_.advance(b, int64_t{i} * f_.target.vector_bytes)));
    const auto join = [&](Val x, Val y) {
      return f_.pinned(sign > 0 ? f_.ir.CreateFAdd(x, y) : f_.ir.CreateFSub(x, y));
    };
    for (int r = 0; r < rows_; ++r) {
      std::array<Val, 2> row{};
      for (int i = 0; i < depth; ++i)
        row[i] = f_.pinned(broadcast(f_.advance(a, r * kPeriodBytes + int64_t{4} * i)));
      for (int v = 0; v < 2; ++v) {
        const Variable& sum = sums_[2 * r + v];
        const Val left = sign == 0 ? row[0] : join(row[0], columns[2 + v]);
        add_product(f_, sum, left, sign == 0 ? columns[v] : join(row[1], columns[v]), sign);
        sum.set(f_.pinned(sum.get()));
      }
    }
  }

  void finish_row(Val tile, int r, Val sound) {
    auto& ir = f_.ir;
    const Val row = broadcast(member(f_, tile, offsetof(PairedTile, surplus), r));
    const Val least = f_.splat(f_.float_argument(offsetof(Arguments, least)), lanes_);
    std::array<Val, 2> sums{}, large{};
    for (int v = 0; v < 2; ++v) {
      const Val column =
          f_.load(type_, member(f_, pointer(offsetof(Arguments, columns)),
                                offsetof(PairedColumns, surplus), int64_t{v} * lanes_));
      sums[v] = ir.CreateFSub(sums_[2 * r + v].get(), ir.CreateFAdd(row, column));
      large[v] = ir.CreateFCmpOGT(magnitude(f_, sums[v]), least);
    }
    const Val is_sound = ir.CreateOrReduce(ir.CreateOr(large[0], large[1]));
    f_.store(ir.CreateZExt(is_sound, ir.getInt8Ty()), sound);

    const Val unscale = broadcast(
        ir.CreateSelect(is_sound, member(f_, tile, offsetof(PairedTile, unscale), r), f_.zeros()));
    const Val place = f_.advance(
        pointer(offsetof(Arguments, sums)),
        f_.load(ir.getInt64Ty(), member(f_, tile, offsetof(PairedTile, offsets), int64_t{2} * r)));
    const Val earlier = ir.CreateSelect(ir.CreateIsNotNull(integer(offsetof(Arguments, resume))),
                                        place, f_.zeros());
    for (int v = 0; v < 2; ++v) {
      const int64_t offset = int64_t{v} * f_.target.vector_bytes;
      f_.store(emit_mul_add(f_, sums[v], unscale, f_.load(type_, f_.advance(earlier, offset))),
               f_.advance(place, offset));
    }
  }

  FunctionBuilder& f_;
  int rows_, lanes_;
  llvm::Type* type_;
  std::vector<Variable> sums_;
};

}  // namespace

Function<PairedRowsArguments> measure_rows_function(Jit& jit, int rows) {
  return Function<PairedRowsArguments>(jit.request(
      text("measure rows ", rows), [=](FunctionBuilder& f) { generate_measure_rows(f, rows); }));
}

Function<PairedRowsArguments> scale_rows_function(Jit& jit, int rows) {
  return Function<PairedRowsArguments>(jit.request(
      text("scale rows ", rows), [=](FunctionBuilder& f) { generate_scale_rows(f, rows); }));
}

Function<PairedColumnsArguments> measure_columns_function(Jit& jit, DType weights) {
  return Function<PairedColumnsArguments>(
      jit.request(text("measure columns ", weights),
                  [weights](FunctionBuilder& f) { generate_columns(f, weights); }));
}

Function<PairedArguments> paired_function(Jit& jit, int rows) {
  return Function<PairedArguments>(
      jit.request(text("paired tiles ", rows),
                  [=](FunctionBuilder& f) { ProductGenerator(f, rows).generate(); }));
}

}  // namespace glow::cpu
