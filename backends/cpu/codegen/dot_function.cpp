#include "backends/cpu/codegen/functions.h"
#include "backends/cpu/codegen/primitives.h"
#include "torch_glow/ir/error.h"

namespace glow::cpu {
namespace {

using Values = std::vector<Val>;

// The sum of each vector's lanes, side by side.
Val sums_of_four(FunctionBuilder& f, DType dtype, std::span<const Variable> vectors) {
  const int lanes = f.target.lanes(dtype);
  // Each run of four lanes gets a part of each sum.
  const auto part = [&](size_t i) {
    const Val x = vectors[i].get();
    return lanes >= kDotColumns ? x
                                : f.ir.CreateShuffleVector(
                                      x, llvm::Constant::getNullValue(x->getType()), {0, 1, 2, 3});
  };
  const auto fold = [&](size_t i) {
    const Val first = part(i);
    return emit_neighbour_sums(f, first, part(i + 1), kDotColumns);
  };
  const Val low = fold(0);
  Val sums = emit_neighbour_sums(f, low, fold(2), kDotColumns);
  for (int half = lanes / 2; half >= kDotColumns; half /= 2)
    sums = f.ir.CreateFAdd(f.lanes(sums, 0, half), f.lanes(sums, half, half));
  return sums;
}

// With `fresh`, only the bits that are set in it count.
void add_products(FunctionBuilder& f, DType dtype, const Values& rows, const Values& columns,
                  Val offset, Val fresh, const std::vector<Variable>& sums, bool bf16_pairs) {
  llvm::Type* type = f.vector(dtype, f.target.lanes(dtype));
  const auto load = [&](Val start) {
    const Val x = f.load(type, f.advance(start, offset));
    if (fresh == nullptr) return x;
    return f.ir.CreateBitCast(f.ir.CreateAnd(f.ir.CreateBitCast(x, fresh->getType()), fresh), type);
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

void generate_dots(FunctionBuilder& f, DType dtype, int height, bool bf16_pairs) {
  using Arguments = DotArguments;
  auto& ir = f.ir;
  const int lanes = f.target.lanes(dtype);
  const auto integer = [&](size_t offset) { return f.integer_argument(offset); };
  const Val depth = integer(offsetof(Arguments, depth)),
            count = integer(offsetof(Arguments, columns));
  const Val bytes = f.sub(f.mul(depth, f.number(size_of(dtype))),
                          f.mul(integer(offsetof(Arguments, odd)), f.number(2)));
  const Val whole = ir.CreateAnd(bytes, f.number(-f.target.vector_bytes));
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
    for (int i = 0; i < height * kDotColumns; ++i) sums.push_back(f.zeroed(f.vector(dtype, lanes)));
    f.loop(f.number(0), whole, f.target.vector_bytes, [&](Val offset) {
      for (int64_t i = 0; i < dot_prefetches(f.target); ++i) {
        f.prefetch(ahead.get(), weights_level(f.target));
        ahead.set(f.advance(ahead.get(), integer(offsetof(Arguments, prefetch_step))));
      }
      add_products(f, dtype, rows, columns, offset, nullptr, sums, bf16_pairs);
    });
    f.when(ir.CreateICmpNE(whole, bytes), [&] {
      const int halves = f.target.lanes(DType::I16);
      const Val last = f.sub(bytes, f.number(f.target.vector_bytes));
      const Val seen = ir.CreateTrunc(ir.CreateLShr(f.sub(whole, last), 1), ir.getInt16Ty());
      const Val fresh =
          ir.CreateICmpSGE(f.lane_numbers(ir.getInt16Ty(), halves), f.splat(seen, halves));
      add_products(f, dtype, rows, columns, last,
                   ir.CreateSExt(fresh, f.vector(DType::I16, halves)), sums, bf16_pairs);
    });

    const Val resume = ir.CreateIsNotNull(integer(offsetof(Arguments, a_offset)));
    Val place = ir.CreateGEP(f.type(dtype), f.pointer_argument(offsetof(Arguments, sums)), first);
    for (size_t r = 0; r < rows.size(); ++r) {
      const Val four = sums_of_four(f, dtype, std::span(sums).subspan(r * kDotColumns));
      f.store(
          ir.CreateFAdd(four, f.load(four->getType(), ir.CreateSelect(resume, place, f.zeros()))),
          place);
      place = f.advance(place, integer(offsetof(Arguments, sums_stride)));
    }
  });
}

}  // namespace

Function<DotArguments> dot_function(Jit& jit, DType dtype, int rows, bool bf16_pairs) {
  return Function<DotArguments>(
      jit.request(text("dots ", dtype, ' ', rows, ' ', bf16_pairs),
                  [=](FunctionBuilder& f) { generate_dots(f, dtype, rows, bf16_pairs); }));
}

}  // namespace glow::cpu
