// Convolutions that run depth first.
#include "backends/cpu/steps/chain_step.h"
#include "backends/interpreter/backend.h"
#include "tests/cpp/cpu_harness.h"
#include "torch_glow/kernels/layouts.h"
#include "torch_glow/passes/fold_constants.h"
#include "torch_glow/passes/passes.h"

namespace glow::testing {
namespace {

// With a cache this small, small images are chained.
cpu::Target small_cache() {
  cpu::Target target = cpu::host_target();
  target.l2_bytes = 96 << 10;
  return target;
}

std::unique_ptr<Compiler> make_chaining(const Host& on) {
  return cpu::make_compiler_for(on, small_cache());
}

int64_t links(const Graph& graph) {
  const Folded folded = fold_constants(optimize(graph, {small_cache().panel_bytes()}));
  Schedule schedule = make_schedule(folded.main, folded.strides);
  cpu::Jit jit(small_cache());
  cpu::link_chains(schedule, {jit});
  return std::ranges::count_if(schedule.kernels, &Kernel::takes_lines);
}

struct Block {
  Value wide, result;
};

Block inverted_residual(Value x, int64_t window, int64_t stride, int64_t padding,
                        int64_t dilation) {
  Builder& b = *x.builder;
  const Value wide = maximum(conv(x, weights(b, {1, 40, x.extent(1), 1, 1}), 1, 0), 0);
  const Value mixed =
      silu(conv(wide, weights(b, {40, 1, 1, window, window}), stride, padding, dilation));
  const Value narrow = conv(mixed, weights(b, {1, 20, 40, 1, 1}), 1, 0);
  return {wide, narrow.shape() == x.shape() ? narrow + x : narrow};
}

Value image(Builder& b) { return permute(floats(b, {2, 37, 53, 20}), {0, 3, 1, 2}) * 2; }

TEST(CpuChains, AgreeAtEveryGeometryAndNumberOfWorkers) {
  for (const Shape& g : {Shape{3, 1, 1, 1}, Shape{3, 2, 1, 1}, Shape{5, 2, 0, 1}, Shape{3, 1, 2, 2},
                         Shape{2, 1, 4, 1}, Shape{1, 2, 0, 1}}) {
    Builder b;
    const Value x = b.add(op::Layout{channels_last(4)}, {image(b)});
    const Graph graph =
        finish({reduce(ScalarOp::Max, inverted_residual(x, g[0], g[1], g[2], g[3]).result, {1})});
    EXPECT_EQ(links(graph), 2) << Listed{g};
    const Arrays inputs = random_inputs(graph);
    const Array expected = run(interpreter::make_compiler, graph, inputs).value()[0];
    for (int threads : {1, 3, 20}) {
      EXPECT_TRUE(close(run(make_chaining, graph, inputs, threads).value()[0], expected, 1e-5))
          << Listed{g} << threads;
    }
  }
}

TEST(CpuChains, ATensorThatIsReadAgainIsStoredWhole) {
  Builder b;
  const Block block = inverted_residual(image(b), 3, 1, 1, 1);
  const Graph graph = finish({block.result, reduce(ScalarOp::Add, block.wide, {2})});
  EXPECT_EQ(links(graph), 1);
  EXPECT_TRUE(matches_interpreter(make_chaining, graph));
}

}  // namespace
}  // namespace glow::testing
