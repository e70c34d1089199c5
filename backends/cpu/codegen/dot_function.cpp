#include "backends/cpu/codegen/functions.h"
#include "backends/cpu/codegen/primitives.h"
#include "torch_glow/ir/error.h"

namespace glow::cpu {
namespace {

using Values = std::vector<Val>;

// The sum of each vector's lanes, side by side.
Val sums_of_four(FunctionBuilder& f, std::span<const Variable> vectors) {
  const int lanes = f.target.lanes(DType::F32);
  const auto fold = [&](Val a, Val b, int run) {
    // Within each 16 bytes: runs of `a` and `b` in turns, from their first halves or their second.
    std::array<std::vector<int>, 2> picks;
    for (int half : {0, 1}) {
      for (int i = 0; i < lanes; ++i)
        picks[half].push_back(i / 4 * 4 + 2 * half + (run == 1 ? i % 4 / 2 : i % 2) +
                              i / run % 2 * lanes);
    }
    return f.ir.CreateFAdd(f.ir.CreateShuffleVector(a, b, picks[0]),
                           f.ir.CreateShuffleVector(a, b, picks[1]));
  };
  const Val low = fold(vectors[0].get(), vectors[1].get(), 1);
  Val sums = fold(low, fold(vectors[2].get(), vectors[3].get(), 1), 2);
  for (int half = lanes / 2; half >= kDotColumns; half /= 2)
    sums = f.ir.CreateFAdd(f.lanes(sums, 0, half), f.lanes(sums, half, half));
  return sums;
}

// With `fresh`, only those lanes count.
void add_products(FunctionBuilder& f, const Values& rows, const Values& columns, Val k, Val fresh,
                  const std::vector<Variable>& sums, bool bf16_pairs) {
  llvm::Type* type = f.vector(DType::F32, f.target.lanes(DType::F32));
  const auto load = [&](Val start) {
    const Val x = f.load(type, f.ir.CreateGEP(f.ir.getFloatTy(), start, k));
    return fresh == nullptr ? x : f.ir.CreateSelect(fresh, x, llvm::Constant::getNullValue(type));
  };
  Values left;
  for (Val row : rows) left.push_back(load(row));
  for (int c = 0; c < kDotColumns; ++c) {
    const Val right = load(columns[c]);
    for (size_t r = 0; r < rows.size(); ++r) {
      const Variable& sum = sums[r * kDotColumns + c];
      sum.set((bf16_pairs ? emit_bf16_dot : emit_mul_add)(f, left[r], right, sum.get()));
    }
  }
}

void generate_dots(FunctionBuilder& f, int height, bool bf16_pairs) {
  using Arguments = DotArguments;
  auto& ir = f.ir;
  const int lanes = f.target.lanes(DType::F32);
  const auto integer = [&](size_t offset) { return f.integer_argument(offset); };
  const Val depth = integer(offsetof(Arguments, depth)),
            count = integer(offsetof(Arguments, columns));
  const Val whole = ir.CreateAnd(depth, f.number(-lanes));
  const Variable ahead = f.variable(f.pointer_argument(offsetof(Arguments, prefetch)));
  Values rows(height);
  for (int r = 0; r < height; ++r) {
    rows[r] = f.advance(f.load(ir.getPtrTy(), f.advance(f.pointer_argument(offsetof(Arguments, a)),
                                                        int64_t{8} * r)),
                        integer(offsetof(Arguments, a_offset)));
  }

  f.loop(f.number(0), count, kDotColumns, [&](Val first) {
    Values columns(kDotColumns);
    for (int c = 0; c < kDotColumns; ++c) {
      const Val column = f.min(f.add(first, f.number(c)), f.sub(count, f.number(1)));
      columns[c] = f.advance(f.pointer_argument(offsetof(Arguments, b)),
                             f.mul(column, integer(offsetof(Arguments, column_stride))));
    }
    std::vector<Variable> sums;
    for (int i = 0; i < height * kDotColumns; ++i)
      sums.push_back(f.zeroed(f.vector(DType::F32, lanes)));
    f.loop(f.number(0), whole, lanes, [&](Val k) {
      for (int64_t i = 0; i < dot_prefetches(f.target); ++i) {
        f.prefetch(ahead.get());
        ahead.set(f.advance(ahead.get(), integer(offsetof(Arguments, prefetch_step))));
      }
      add_products(f, rows, columns, k, nullptr, sums, bf16_pairs);
    });
    f.when(ir.CreateICmpNE(whole, depth), [&] {
      const Val last = f.sub(depth, f.number(lanes));
      const Val seen = f.splat(ir.CreateTrunc(f.sub(whole, last), ir.getInt32Ty()), lanes);
      add_products(f, rows, columns, last,
                   ir.CreateICmpSGE(f.lane_numbers(ir.getInt32Ty(), lanes), seen), sums,
                   bf16_pairs);
    });

    const Val resume = ir.CreateIsNotNull(integer(offsetof(Arguments, a_offset)));
    Val place = ir.CreateGEP(ir.getFloatTy(), f.pointer_argument(offsetof(Arguments, sums)), first);
    for (size_t r = 0; r < rows.size(); ++r) {
      const Val four = sums_of_four(f, std::span(sums).subspan(r * kDotColumns));
      f.store(
          ir.CreateFAdd(four, f.load(four->getType(), ir.CreateSelect(resume, place, f.zeros()))),
          place);
      place = f.advance(place, integer(offsetof(Arguments, sums_stride)));
    }
  });
}

}  // namespace

Function<DotArguments> dot_function(Jit& jit, int rows, bool bf16_pairs) {
  return Function<DotArguments>(
      jit.request(text("dots ", rows, ' ', bf16_pairs),
                  [=](FunctionBuilder& f) { generate_dots(f, rows, bf16_pairs); }));
}

}  // namespace glow::cpu
