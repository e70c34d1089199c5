#include "backends/cpu/codegen/outer_function.h"

#include "backends/cpu/codegen/primitives.h"
#include "torch_glow/ir/error.h"

namespace glow::cpu {
namespace {

void generate_outer(FunctionBuilder& f, const OuterSpec& spec) {
  using Arguments = OuterArguments;
  const int lanes = f.target.lanes(DType::F32);
  const int64_t vector_bytes = f.target.vector_bytes;
  llvm::Type* type = f.vector(DType::F32, lanes);
  const Val depth = f.integer_argument(offsetof(Arguments, depth));
  std::vector<Variable> sums;
  for (int i = 0; i < spec.rows * spec.vectors; ++i) sums.push_back(f.zeroed(type));

  f.loop(f.number(0), depth, 1, [&](Val k) {
    const auto address = [&](size_t table, Val entry, size_t offset) {
      const Val place = f.ir.CreateGEP(f.ir.getPtrTy(), f.pointer_argument(table), entry);
      return f.advance(f.load(f.ir.getPtrTy(), place), f.integer_argument(offset));
    };
    const auto pixel_in = [&](int64_t table) {
      return address(offsetof(Arguments, pixels), f.add(k, f.mul(depth, f.number(table))),
                     offsetof(Arguments, offset));
    };
    f.prefetch(address(offsetof(Arguments, ahead), k, offsetof(Arguments, ahead_offset)));
    f.prefetch(f.advance(f.pointer_argument(offsetof(Arguments, stream)),
                         f.mul(k, f.integer_argument(offsetof(Arguments, stream_step)))));
    const Val row = f.advance(f.pointer_argument(offsetof(Arguments, b)),
                              f.mul(k, f.number(spec.vectors * vector_bytes)));
    std::vector<Val> right(spec.vectors);
    for (int v = 0; v < spec.vectors; ++v)
      right[v] = f.load(type, f.advance(row, v * vector_bytes));
    Val pixel = pixel_in(0);
    for (int64_t r = 0; r < spec.rows; ++r) {
      Val left = nullptr;
      if (spec.depthwise) {
        pixel = pixel_in(r);
      } else {
        left = f.splat(f.load(f.ir.getFloatTy(), f.advance(pixel, 4 * r)), lanes);
      }
      for (int v = 0; v < spec.vectors; ++v) {
        if (spec.depthwise) left = f.load(type, f.advance(pixel, v * vector_bytes));
        const Variable& sum = sums[r * spec.vectors + v];
        sum.set(emit_mul_add(f, left, right[v], sum.get()));
      }
    }
  });

  const auto place = [&](size_t i) {
    return f.advance(f.pointer_argument(offsetof(Arguments, sums)),
                     static_cast<int64_t>(i) * vector_bytes);
  };
  f.when(f.ir.CreateIsNotNull(f.integer_argument(offsetof(Arguments, resume))), [&] {
    for (size_t i = 0; i < sums.size(); ++i)
      sums[i].set(f.ir.CreateFAdd(sums[i].get(), f.load(type, place(i))));
  });
  for (size_t i = 0; i < sums.size(); ++i) f.store(sums[i].get(), place(i));
}

}  // namespace

Function<OuterArguments> outer_function(Jit& jit, const OuterSpec& spec) {
  return Function<OuterArguments>(
      jit.request(text("outer ", spec.rows, 'x', spec.vectors, ' ', spec.depthwise),
                  [spec](FunctionBuilder& f) { generate_outer(f, spec); }));
}

}  // namespace glow::cpu
