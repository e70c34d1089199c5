// Counts the bytes that the CPU backend holds.
#include <atomic>
#include <cmath>
#include <thread>

#include "backends/interpreter/backend.h"
#include "tests/cpp/cpu_harness.h"

namespace glow::testing {
namespace {

// Sizes here stay under a megabyte. Above that, a block has slack that is never touched.
class CountingHost final : public Host {
 public:
  void run_team(int threads, TeamTask task, void* context) const override {
    host().run_team(threads, task, context);
  }
  int thread_count() const override { return host().thread_count(); }
  std::shared_ptr<std::byte> allocate(int64_t bytes) const override {
    held += bytes;
    const std::shared_ptr<std::byte> memory = host().allocate(bytes);
    return {memory.get(), [this, memory, bytes](std::byte*) { held -= bytes; }};
  }

  mutable std::atomic<int64_t> held = 0;
};

class CpuMemory : public ::testing::Test {
 protected:
  // Runs the graph, with the same weights whatever the activations, and keeps its plan.
  void add_plan(const Graph& graph, uint32_t seed = 0) {
    plans.push_back(compiler->compile(graph));
    check_plan(*plans.back(), graph, seed);
  }

  static void check_plan(const Executable& plan, const Graph& graph, uint32_t seed) {
    const Arrays inputs = random_inputs(graph, seed);
    EXPECT_TRUE(close(run(plan, graph, inputs).value()[0],
                      run(interpreter::make_compiler, graph, inputs).value()[0], 1e-4));
  }

  // All that is held once the arena, which another compiler's larger one replaces, is gone.
  int64_t constant_bytes() {
    Builder b;
    const Value x = floats(b, {512, 400});
    const Graph graph = finish({reduce(ScalarOp::Add, b.add(op::Layout{{1, 0}}, {x}), {0})});
    EXPECT_TRUE(run(cpu::make_compiler, graph, random_inputs(graph)));
    return counting.held;
  }

  CountingHost counting;
  std::unique_ptr<Compiler> compiler = make_avx2_shaped(counting);
  std::vector<std::shared_ptr<const Executable>> plans;
};

Graph linear(int64_t rows, Binding binding) {
  Builder b;
  const Value w = floats(b, {128, 192}, binding);
  return finish({matmul(floats(b, {rows, 128}), w)});
}

TEST_F(CpuMemory, AllRowCountsShareOnePackedCopy) {
  for (int64_t rows : {1, 2, 7, 16, 50, 200}) add_plan(linear(rows, Binding::Frozen));
  EXPECT_LE(constant_bytes(), 128 * 192 * 4 * 102 / 100);
  plans.clear();
  compiler.reset();
  EXPECT_EQ(counting.held, 0);
}

Graph scaled(int64_t rows) {
  Builder b;
  const Value w = apply(ScalarOp::Exp, floats(b, {64, 64}, Binding::Live));
  return finish({floats(b, {rows, 64, 64}) * w});
}

TEST_F(CpuMemory, NothingIsWrittenOverWhileAnotherCallReadsIt) {
  const Graph graph = scaled(16);
  const auto plan = compiler->compile(graph);
  std::vector<std::jthread> callers;
  for (uint32_t seed = 0; seed < 4; ++seed) {
    callers.emplace_back([&, inputs = random_inputs(graph, seed)] {
      const Array expected = run(interpreter::make_compiler, graph, inputs).value()[0];
      for (int call = 0; call < 10; ++call)
        EXPECT_TRUE(close(run(*plan, graph, inputs).value()[0], expected, 1e-5));
    });
  }
}

TEST_F(CpuMemory, NoPlanKeepsTheOldFormOfAWeightThatChanged) {
  for (uint32_t rows = 2; rows < 8; ++rows) add_plan(scaled(rows), rows);
  check_plan(*plans[0], scaled(2), 2);
  EXPECT_EQ(constant_bytes(), 64 * 64 * 4);
}

TEST_F(CpuMemory, ValuesThatFollowTheShapeAreNotKeptForEach) {
  for (int64_t length = 10; length < 40; ++length) {
    Builder b;
    const Value positions = apply(ScalarOp::Exp, slice(weights(b, {64, 32}), 0, 0, length));
    add_plan(finish({floats(b, {length, 32}) + positions}));
  }
  EXPECT_EQ(constant_bytes(), 10 * 32 * 4);
}

Graph convolution(int64_t size) {
  Builder b;
  const Value w = weights(b, {1, 32, 32, 3, 3});
  const Value x = floats(b, {1, 32, size, size});
  return finish({b.add(op::Conv{{1, 1}, {1, 1}, {1, 1}, {1, 1}}, {x, w})});
}

TEST_F(CpuMemory, AllImageSizesShareOneWinogradCopy) {
  add_plan(convolution(24));
  const int64_t first = constant_bytes();
  EXPECT_GT(first, 32 * 32 * 9 * 4);
  for (int64_t size : {1, 2, 3, 6, 10, 17}) add_plan(convolution(size));
  EXPECT_EQ(constant_bytes(), first);
}

TEST_F(CpuMemory, TheDirectCopyGoesWhenNoCallNeedsIt) {
  const Graph graph = convolution(24);
  add_plan(graph);
  const int64_t first = constant_bytes();
  const Arrays clean = random_inputs(graph);
  Arrays spoiled = random_inputs(graph);
  spoiled[1].set(0, std::nan(""));
  EXPECT_TRUE(run(*plans[0], graph, spoiled));
  EXPECT_LE(constant_bytes(), first + 32 * 32 * 9 * 4);
  for (int call = 0; call < 64; ++call) EXPECT_TRUE(run(*plans[0], graph, clean));
  EXPECT_EQ(constant_bytes(), first);
}

TEST_F(CpuMemory, PlansAndGroupsShareOneArenaThatFitsTheLiveSet) {
  // Each stored value is read by the next alone, so the widest two neighbours are the live set.
  const auto chain = [](int64_t rows) {
    Builder b;
    Value x = floats(b, {rows, 64});
    for (int64_t copies : {1, 4, 2, 1, 3, 1, 4, 1}) {
      const Value narrow = slice(x, 1, 0, 64);
      const Value wide = broadcast(reshape(narrow, {rows, 1, 64}), {rows, copies, 64});
      x = b.add(op::Layout{{0, 1}}, {reshape(wide, {rows, copies * 64}) + 1});
    }
    return finish({x * 2});
  };
  for (int64_t rows = 100; rows <= 300; rows += 10) add_plan(chain(rows));
  compiler = cpu::make_compiler(counting);
  add_plan(chain(300));
  const int64_t live = 300 * (4 + 2) * 64 * 4;
  EXPECT_GE(counting.held, live);
  EXPECT_LE(counting.held, live * 12 / 10);
}

}  // namespace
}  // namespace glow::testing
