#include "backends/cpu/codegen/sort_function.h"

#include "backends/cpu/codegen/order_key.h"
#include "torch_glow/ir/error.h"

namespace glow::cpu {
namespace {

// An element's rank starts as its position, and each pair that is out of order trades one.
void generate_ranks(FunctionBuilder& f, DType dtype, bool descending) {
  auto& ir = f.ir;
  const auto lines = static_cast<int>(kRankedBytes / size_of(dtype));
  llvm::Type* integers = f.vector(key_type(dtype), lines);
  const auto at = [&](size_t array, Val i) {
    return ir.CreateGEP(integers, f.pointer_argument(array), i);
  };
  constexpr size_t kKeys = offsetof(RankArguments, elements),
                   kRanks = offsetof(RankArguments, ranks);
  f.loop(f.number(0), f.integer_argument(offsetof(RankArguments, length)), 1, [&](Val i) {
    Val key = emit_order_key(f, f.load(f.vector(dtype, lines), at(kKeys, i)), dtype);
    if (descending) key = ir.CreateNot(key);
    f.store(key, at(kKeys, i));
    const Variable rank = f.variable(f.splat(ir.CreateTrunc(i, integers->getScalarType()), lines));
    f.loop(f.number(0), i, 1, [&](Val earlier) {
      const Val passes = ir.CreateICmpSLT(key, f.load(integers, at(kKeys, earlier)));
      const Val minus_one = ir.CreateSExt(passes, integers);
      rank.set(f.add(rank.get(), minus_one));
      f.store(f.sub(f.load(integers, at(kRanks, earlier)), minus_one), at(kRanks, earlier));
    });
    f.store(rank.get(), at(kRanks, i));
  });
}

}  // namespace

Function<RankArguments> rank_function(Jit& jit, DType dtype, bool descending) {
  return Function<RankArguments>(
      jit.request(text("ranks ", dtype, descending),
                  [=](FunctionBuilder& f) { generate_ranks(f, dtype, descending); }));
}

}  // namespace glow::cpu
