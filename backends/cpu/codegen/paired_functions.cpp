// Winograd's inner product trades a multiplication for two additions:
//
//   a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
//
// The last two terms, the surplus, belong to a row alone and to a column alone. Half of the depth
// is paired, which loads the adders and the multipliers about evenly. Every other pair uses
// differences, which turns its surplus round, so that sums of positive rows do not swell.
//
// No digits are lost if the elements of A and of B are about as large as each other, and the
// results are not small beside them. So rows are scaled by powers of two, and results are checked.
#include "backends/cpu/codegen/functions.h"
#include "backends/cpu/codegen/primitives.h"

namespace glow::cpu {
namespace {

using llvm::ConstantFP;

// The sign of the surplus of the pair that starts at each place of the period; 0 where none does.
constexpr std::array<float, kPairedPeriod> kSigns{1, 0, 0, 0, -1, 0, 0, 0};
constexpr int64_t kPeriodBytes = int64_t{4} * kPairedPeriod;
// Rows are not scaled further than this, which keeps every square far from overflow and underflow.
constexpr double kMostScale = 0x1p24, kHugeSum = 0x1p100;
// Rows whose elements all lack these bits, such as integers, may be meant to give exact sums.
constexpr uint32_t kLowBits = 0xff;

Variable zeroed(FunctionBuilder& f, llvm::Type* type) {
  return f.variable(llvm::Constant::getNullValue(type));
}

void add_product(FunctionBuilder& f, const Variable& sum, Val a, Val b, float sign = 1) {
  sum.set(emit_mul_add(f, sign < 0 ? f.ir.CreateFNeg(a) : a, b, sum.get()));
}

Val element(FunctionBuilder& f, Val row, Val k) {
  return f.ir.CreateGEP(f.ir.getFloatTy(), row, k);
}

// Of a tile's first row, for a step of `walk` below.
Val scaled_element(FunctionBuilder& f, Val tile, Val k, int width) {
  const Val start = width == 1 ? f.ir.CreateAnd(k, f.number(-kPairedPeriod)) : k;
  const Val period =
      element(f, f.advance(tile, sizeof(PairedTile)), f.mul(start, f.number(kPairedRows)));
  return width == 1 ? element(f, period, f.sub(k, start)) : period;
}

// Calls `visit` for each period of the depth, and then for each element that is left.
void walk(FunctionBuilder& f, Val depth, llvm::function_ref<void(Val k, int width)> visit) {
  const Val whole = f.ir.CreateAnd(depth, f.number(-kPairedPeriod));
  f.loop(f.number(0), whole, kPairedPeriod, [&](Val k) { visit(k, kPairedPeriod); });
  f.loop(whole, depth, 1, [&](Val k) { visit(k, 1); });
}

class RowsGenerator {
 public:
  using Arguments = PairedRowsArguments;

  explicit RowsGenerator(FunctionBuilder& f)
      : f_(f),
        period_(f.vector(DType::F32, kPairedPeriod)),
        tile_(f.pointer_argument(offsetof(Arguments, tile))),
        depth_(f.integer_argument(offsetof(Arguments, depth))),
        blocks_(f.integer_argument(offsetof(Arguments, blocks))) {}

  void generate() {
    const Val scales = measure();
    std::array<Val, kPairedRows> factors{};
    for (int r = 0; r < kPairedRows; ++r)
      factors[r] = f_.splat(f_.ir.CreateExtractElement(scales, r), kPairedPeriod);
    for_each_vector([&](int r, Val k, Val x, int width) {
      f_.store(f_.ir.CreateFMul(x, f_.lanes(factors[r], 0, width)),
               f_.advance(scaled_element(f_, tile_, k, width), r * kPeriodBytes));
    });
  }

 private:
  void for_each_vector(llvm::function_ref<void(int row, Val k, Val x, int width)> visit) {
    f_.loop(f_.number(0), blocks_, 1, [&](Val block) {
      const Val table =
          f_.advance(f_.pointer_argument(offsetof(Arguments, a)),
                     f_.mul(block, f_.integer_argument(offsetof(Arguments, a_stride))));
      std::array<Val, kPairedRows> rows{};
      for (int r = 0; r < kPairedRows; ++r) {
        rows[r] = f_.advance(f_.load(f_.ir.getPtrTy(), f_.advance(table, int64_t{8} * r)),
                             f_.integer_argument(offsetof(Arguments, a_offset)));
      }
      walk(f_, depth_, [&](Val k, int width) {
        for (int r = 0; r < kPairedRows; ++r) {
          visit(r, f_.add(f_.mul(block, depth_), k),
                f_.load(f_.vector(DType::F32, width), element(f_, rows[r], k)), width);
        }
      });
    });
  }

  // Fills in the tile's head, and returns each row's scale.
  Val measure() {
    auto& ir = f_.ir;
    llvm::Type* integers = f_.vector(DType::I32, kPairedPeriod);
    std::vector<Variable> squares, neighbours, bits;
    for (int r = 0; r < kPairedRows; ++r) {
      squares.push_back(zeroed(f_, period_));
      neighbours.push_back(zeroed(f_, period_));
      bits.push_back(zeroed(f_, integers));
    }
    for_each_vector([&](int r, Val, Val x, int width) {
      if (width == 1) {
        x = ir.CreateInsertElement(llvm::Constant::getNullValue(period_),
                                   ir.CreateExtractElement(x, uint64_t{0}), uint64_t{0});
      }
      add_product(f_, squares[r], x, x);
      add_product(f_, neighbours[r], x, ir.CreateShuffleVector(x, {1, 0, 3, 2, 5, 4, 7, 6}));
      bits[r].set(ir.CreateOr(bits[r].get(), ir.CreateBitCast(x, integers)));
    });

    llvm::Type* rows = f_.vector(DType::F32, kPairedRows);
    Val total = llvm::PoisonValue::get(rows), surplus = total;
    Val any = llvm::PoisonValue::get(f_.vector(DType::I32, kPairedRows));
    for (int r = 0; r < kPairedRows; ++r) {
      total = ir.CreateInsertElement(total, emit_sum_of_lanes(f_, squares[r].get()), r);
      any = ir.CreateInsertElement(any, ir.CreateOrReduce(bits[r].get()), r);
      const Val pairs = neighbours[r].get();
      surplus =
          ir.CreateInsertElement(surplus,
                                 ir.CreateFSub(ir.CreateExtractElement(pairs, uint64_t{0}),
                                               ir.CreateExtractElement(pairs, kPairedPeriod / 2)),
                                 r);
    }
    const Val wanted = f_.splat(
        f_.load(ir.getFloatTy(), f_.pointer_argument(offsetof(Arguments, squares))), kPairedRows);
    // The power of two nearest to the root of the ratio.
    const Val exact = ir.CreateUnaryIntrinsic(llvm::Intrinsic::sqrt,
                                              ir.CreateFDiv(ir.CreateFAdd(wanted, wanted), total));
    const Val fits = ir.CreateAnd(ir.CreateFCmpOLT(exact, ConstantFP::get(rows, kMostScale)),
                                  ir.CreateFCmpOGT(exact, ConstantFP::get(rows, 1 / kMostScale)));
    const Val scales = ir.CreateBitCast(
        ir.CreateAnd(ir.CreateBitCast(exact, f_.vector(DType::I32, kPairedRows)), 0x7f800000),
        rows);
    // A row of zeros, such as padding, passes the check of its sums, and then multiplies them by 0.
    const Val empty = ir.CreateIsNull(ir.CreateShl(any, 1));
    const Val rich = ir.CreateIsNotNull(ir.CreateAnd(any, kLowBits));
    const Val usable = ir.CreateAndReduce(ir.CreateOr(empty, ir.CreateAnd(fits, rich)));
    f_.store(ir.CreateSelect(empty, ConstantFP::get(rows, -kHugeSum),
                             ir.CreateFMul(ir.CreateFMul(surplus, scales), scales)),
             f_.advance(tile_, f_.number(offsetof(PairedTile, surplus))));
    f_.store(ir.CreateSelect(empty, ConstantFP::get(rows, 0),
                             ir.CreateFDiv(ConstantFP::get(rows, 1), scales)),
             f_.advance(tile_, offsetof(PairedTile, unscale)));
    f_.store(ir.CreateZExt(ir.CreateNot(usable), ir.getInt64Ty()),
             f_.advance(tile_, offsetof(PairedTile, refused)));
    return ir.CreateSelect(empty, ConstantFP::get(rows, 0), scales);
  }

  FunctionBuilder& f_;
  llvm::Type* period_;
  Val tile_, depth_, blocks_;
};

// The two vectors of row `k` + `ahead` of a panel.
std::array<Val, 2> panel_row(FunctionBuilder& f, Val panel, Val k, int ahead) {
  const int64_t bytes = f.target.panel_bytes();
  const Val row = f.advance(f.advance(panel, f.mul(k, f.number(bytes))), ahead * bytes);
  llvm::Type* type = f.vector(DType::F32, f.target.lanes(DType::F32));
  const Val first = f.load(type, row);
  return {first, f.load(type, f.advance(row, bytes / 2))};
}

void generate_columns(FunctionBuilder& f) {
  using Arguments = PairedColumnsArguments;
  auto& ir = f.ir;
  const int lanes = f.target.lanes(DType::F32);
  llvm::Type *type = f.vector(DType::F32, lanes), *integers = f.vector(DType::I32, lanes);
  const Val zero = llvm::Constant::getNullValue(type);
  // Several chains for each vector hide the latency.
  constexpr int kChains = 2;
  std::vector<Variable> squares, surplus, zeros;
  for (int v = 0; v < 2; ++v) {
    for (int i = 0; i < kChains; ++i) squares.push_back(zeroed(f, type));
    surplus.push_back(zeroed(f, type));
    zeros.push_back(zeroed(f, integers));
  }
  walk(f, f.integer_argument(offsetof(Arguments, depth)), [&](Val k, int width) {
    std::array<Val, 2> before{};
    for (int i = 0; i < width; ++i) {
      const auto row = panel_row(f, f.pointer_argument(offsetof(Arguments, b)), k, i);
      for (int v = 0; v < 2; ++v) {
        add_product(f, squares[v * kChains + i % kChains], row[v], row[v]);
        zeros[v].set(
            ir.CreateOr(zeros[v].get(), ir.CreateSExt(ir.CreateFCmpOEQ(row[v], zero), integers)));
        if (i > 0 && kSigns[i - 1] != 0)
          add_product(f, surplus[v], before[v], row[v], kSigns[i - 1]);
      }
      before = row;
    }
  });
  for (int v = 0; v < 2; ++v) {
    Val total = zero;
    for (int i = 0; i < kChains; ++i) total = ir.CreateFAdd(total, squares[v * kChains + i].get());
    const Val place = f.advance(f.pointer_argument(offsetof(Arguments, columns)),
                                int64_t{v} * f.target.vector_bytes);
    f.store(surplus[v].get(), f.advance(place, f.number(offsetof(PairedColumns, surplus))));
    f.store(ir.CreateSelect(ir.CreateIsNull(zeros[v].get()), total, zero),
            f.advance(place, offsetof(PairedColumns, squares)));
  }
}

class ProductGenerator {
 public:
  using Arguments = PairedArguments;

  explicit ProductGenerator(FunctionBuilder& f)
      : f_(f), lanes_(f.target.lanes(DType::F32)), type_(f.vector(DType::F32, lanes_)) {}

  void generate() {
    auto& ir = f_.ir;
    const Variable done = f_.variable(f_.number(0));
    const Variable ahead = f_.variable(pointer(offsetof(Arguments, prefetch)));
    f_.repeat([&] {
      const Val index = done.get();
      const Val tile = f_.advance(pointer(offsetof(Arguments, first)),
                                  f_.mul(index, integer(offsetof(Arguments, tile_bytes))));
      const Val refused = f_.advance(tile, offsetof(PairedTile, refused));
      f_.when(ir.CreateIsNull(f_.load(ir.getInt64Ty(), refused)), [&] {
        multiply(tile, ahead);
        f_.when(remove_surplus(tile), [&] {
          store_sums(tile, index);
          done.set(f_.add(index, f_.number(1)));
        });
      });
      return ir.CreateAnd(ir.CreateICmpNE(done.get(), index),
                          ir.CreateICmpSLT(done.get(), integer(offsetof(Arguments, tiles))));
    });
    f_.store(done.get(), pointer(offsetof(Arguments, done)));
  }

 private:
  Val integer(size_t offset) { return f_.integer_argument(offset); }
  Val pointer(size_t offset) { return f_.pointer_argument(offset); }
  Val broadcast(Val place) { return f_.splat(f_.load(f_.ir.getFloatTy(), place), lanes_); }

  // Everything is pinned: on Zen 3, LLVM's own order and its indexed addresses are 10% slower.
  void multiply(Val tile, const Variable& ahead) {
    for (int i = 0; i < 2 * kPairedRows; ++i) sums_.push_back(zeroed(f_, type_));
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
      a.set(f_.pinned(f_.advance(a.get(), width == 1 ? 4 : kPairedRows * kPeriodBytes)));
      b.set(f_.pinned(f_.advance(b.get(), width * f_.target.panel_bytes())));
      if (width == 1) return;
      f_.prefetch(ahead.get());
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
    for (int r = 0; r < kPairedRows; ++r) {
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

  // Returns whether every row has a sum that is large enough.
  Val remove_surplus(Val tile) {
    auto& ir = f_.ir;
    const Val least = broadcast(pointer(offsetof(Arguments, least)));
    Val sound = ir.getTrue();
    for (int r = 0; r < kPairedRows; ++r) {
      const Val row = broadcast(f_.advance(tile, offsetof(PairedTile, surplus) + 4 * r));
      Val large = nullptr;
      for (int v = 0; v < 2; ++v) {
        const Val column =
            f_.load(type_, f_.advance(pointer(offsetof(Arguments, columns)),
                                      offsetof(PairedColumns, surplus) + 4 * v * lanes_));
        const Variable& sum = sums_[2 * r + v];
        sum.set(ir.CreateFSub(sum.get(), ir.CreateFAdd(row, column)));
        const Val above =
            ir.CreateFCmpOGT(ir.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, sum.get()), least);
        large = v == 0 ? above : ir.CreateOr(large, above);
      }
      sound = ir.CreateAnd(sound, ir.CreateOrReduce(large));
    }
    return sound;
  }

  void store_sums(Val tile, Val index) {
    const Val stride = integer(offsetof(Arguments, sums_stride));
    const Val resume = f_.ir.CreateIsNotNull(integer(offsetof(Arguments, resume)));
    Val row = f_.advance(pointer(offsetof(Arguments, sums)),
                         f_.mul(f_.mul(index, f_.number(kPairedRows)), stride));
    for (int r = 0; r < kPairedRows; ++r, row = f_.advance(row, stride)) {
      const Val unscale = broadcast(f_.advance(tile, offsetof(PairedTile, unscale) + 4 * r));
      const Val earlier = f_.ir.CreateSelect(resume, row, f_.zeros());
      for (int v = 0; v < 2; ++v) {
        const int64_t offset = int64_t{v} * f_.target.vector_bytes;
        f_.store(emit_mul_add(f_, sums_[2 * r + v].get(), unscale,
                              f_.load(type_, f_.advance(earlier, offset))),
                 f_.advance(row, offset));
      }
    }
  }

  FunctionBuilder& f_;
  int lanes_;
  llvm::Type* type_;
  std::vector<Variable> sums_;
};

}  // namespace

Function<PairedRowsArguments> paired_rows_function(Jit& jit) {
  return Function<PairedRowsArguments>(
      jit.request("paired rows", [](FunctionBuilder& f) { RowsGenerator(f).generate(); }));
}

Function<PairedColumnsArguments> paired_columns_function(Jit& jit) {
  return Function<PairedColumnsArguments>(jit.request("paired columns", generate_columns));
}

Function<PairedArguments> paired_function(Jit& jit) {
  return Function<PairedArguments>(
      jit.request("paired tiles", [](FunctionBuilder& f) { ProductGenerator(f).generate(); }));
}

}  // namespace glow::cpu
