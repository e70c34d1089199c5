#include <llvm/Analysis/VectorUtils.h>

#include "backends/cpu/codegen/function_builder.h"
#include "backends/cpu/codegen/functions.h"
#include "torch_glow/ir/error.h"

namespace glow::cpu {
namespace {

// Within each run of `side` elements, interleaves the first or second halves of `a` and `b`.
Val zip(FunctionBuilder& f, Val a, Val b, int lanes, int side, int half) {
  std::vector<int> picks(lanes);
  for (int lane = 0; lane < lanes; ++lane)
    picks[lane] = lane / side * side + (half * side + lane % side) / 2 + lane % 2 * lanes;
  return f.ir.CreateShuffleVector(a, b, picks);
}

// Shuffles are cheap within 16 bytes, and loads can put each 16 bytes in their place.
std::vector<Val> load_transposed(FunctionBuilder& f, DType dtype, const std::vector<Val>& columns,
                                 Val k) {
  const auto side = static_cast<int>(least_transposed_depth(dtype));
  std::vector<Val> vectors(side);
  for (int i = 0; i < side; ++i) {
    std::vector<Val> parts;
    for (size_t column = i; column < columns.size(); column += side)
      parts.push_back(
          f.load(f.vector(dtype, side), f.ir.CreateGEP(f.type(dtype), columns[column], k)));
    vectors[i] = parts.size() > 1 ? llvm::concatenateVectors(f.ir, parts) : parts[0];
  }
  for (int done = 1; done < side; done *= 2) {
    std::vector<Val> zipped(side);
    for (int i = 0; i < side; ++i) {
      zipped[i] = zip(f, vectors[i / 2], vectors[i / 2 + side / 2],
                      static_cast<int>(columns.size()), side, i % 2);
    }
    vectors = std::move(zipped);
  }
  return vectors;
}

void generate_panel(FunctionBuilder& f, DType dtype) {
  using Arguments = PanelArguments;
  const int lanes = f.target.lanes(dtype);
  const int64_t panel = f.target.panel(compute_type(dtype)), side = least_transposed_depth(dtype);
  const Val depth = f.integer_argument(offsetof(Arguments, depth));
  const Val last = f.sub(f.integer_argument(offsetof(Arguments, columns)), f.number(1));
  f.loop(f.number(0), f.number(panel), lanes, [&](Val first) {
    std::vector<Val> columns(lanes);
    for (int i = 0; i < lanes; ++i) {
      columns[i] = f.advance(f.pointer_argument(offsetof(Arguments, source)),
                             f.mul(f.min(f.add(first, f.number(i)), last),
                                   f.integer_argument(offsetof(Arguments, column_stride))));
    }
    f.loop(f.number(0), depth, side, [&](Val next) {
      const Val k = f.min(next, f.sub(depth, f.number(side)));
      const Val square =
          f.ir.CreateGEP(f.type(dtype), f.pointer_argument(offsetof(Arguments, panel)),
                         f.add(f.mul(k, f.number(panel)), first));
      for (int64_t i = 0; Val row : load_transposed(f, dtype, columns, k))
        f.store(row, f.advance(square, i++ * panel * size_of(dtype)));
    });
  });
}

}  // namespace

Function<PanelArguments> panel_function(Jit& jit, DType dtype) {
  return Function<PanelArguments>(jit.request(
      text("panel ", dtype), [dtype](FunctionBuilder& f) { generate_panel(f, dtype); }));
}

}  // namespace glow::cpu
