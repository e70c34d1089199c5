// Allocations that fail and interrupts, at one point after another, and accesses that stray.
#include <atomic>
#include <cstdlib>
#include <new>

#include "backends/cpu/guarded_runs.h"
#include "tests/cpp/cpu_harness.h"
#include "torch_glow/runtime/interrupts.h"

namespace {

// The allocation that brings this to 0 fails, on whichever thread it is made.
std::atomic<int64_t> allocations_left = 0;

}  // namespace

void* operator new(size_t bytes) {
  const bool fails =
      allocations_left.load(std::memory_order_relaxed) > 0 && allocations_left.fetch_sub(1) == 1;
  if (void* block = fails ? nullptr : std::malloc(bytes)) return block;
  throw std::bad_alloc();
}
void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(bytes);
}
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, size_t /*bytes*/) noexcept { std::free(block); }

namespace glow::testing {
namespace {

// Each number gives one kernel that has never been compiled.
Graph layers(int64_t number) {
  Builder b;
  const Value image = conv(floats(b, {1, 16, 12, 12}), weights(b, {1, 16, 16, 3, 3}), 1, 1);
  const Value live = floats(b, {144, 24}, Binding::Live);
  const Value product = b.add(op::MatMul{}, {reshape(image, {16, 144}), live});
  return finish({product + static_cast<double>(number) / 1024});
}

Graph lines() {
  Builder b;
  const Value x = floats(b, {16, 2000});
  return finish({b.add(op::ArgSort{1, 2000}, {x}), b.add(op::Scan{ScalarOp::Add, 1}, {x})});
}

// Buffers for the runs, made while allocations still work.
struct Call {
  explicit Call(const Graph& graph) {
    for (const Array& input : random_inputs(graph)) {
      void* data = memory.emplace_back(host().allocate(input.type().bytes())).get();
      input.write(data, contiguous_strides(input.type().shape));
      inputs.push_back(data);
    }
    for (const Output& output : graph.outputs)
      outputs.push_back(
          memory.emplace_back(host().allocate(graph[output.node].type.bytes())).get());
  }

  std::vector<std::shared_ptr<std::byte>> memory;
  std::vector<const void*> inputs;
  std::vector<void*> outputs;
};

// Whether `action` got as far as that allocation.
bool fail_allocation(int64_t number, const std::function<void()>& action) {
  allocations_left = number;
  try {
    action();
  } catch (const std::bad_alloc&) {
    EXPECT_LE(allocations_left, 0);
  }
  return allocations_left.exchange(0) <= 0;
}

void expect_right(const Executable& executable, const Graph& graph) {
  const Arrays inputs = random_inputs(graph);
  const Arrays expected = run(cpu::make_compiler, graph, inputs).value();
  const Arrays actual = run(executable, graph, inputs, 2).value();
  for (size_t i = 0; i < expected.size(); ++i) EXPECT_TRUE(close(actual[i], expected[i], 1e-5));
}

TEST(CpuFaults, ACompilerOutlivesAFailedAllocation) {
  in_child([] {
    ASSERT_TRUE(cpu_agrees(layers(0)));
    // With --gtest_shuffle, each repetition tries other allocations.
    constexpr int64_t kStep = 211;
    int64_t number = 1 + ::testing::UnitTest::GetInstance()->random_seed() % kStep;
    for (bool failed = true; failed; number += kStep) {
      const Graph graph = layers(number);
      const auto compiler = cpu::make_compiler(host());
      failed = fail_allocation(number, [&] { compiler->compile(graph); });
      expect_right(*compiler->compile(graph), graph);
    }
    EXPECT_GT(number, 20 * kStep);
  });
}

TEST(CpuFaults, AnExecutableOutlivesAFailedAllocationOnAnyThread) {
  in_child([] {
    unsetenv("TORCH_GLOW_GUARD_PAGES");
    for (const Graph& graph : {layers(0), lines()}) {
      const Call call(graph);
      for (int64_t number = 1, failed = 1; failed != 0; ++number) {
        const auto executable = cpu::make_compiler(host())->compile(graph);
        failed = fail_allocation(
            number, [&] { EXPECT_TRUE(executable->run(call.inputs, call.outputs, 3)); });
        expect_right(*executable, graph);
      }
    }
  });
}

TEST(GuardedRuns, FaultOnAByteBeforeOrAfterABuffer) {
  struct Poke final : cpu::Step {
    void run(const cpu::Worker& worker) const override {
      (slot < 0 ? worker.scratch : worker.slots[slot])[place] = std::byte{1};
    }
    int slot = 0, place = 0;
  } poke;
  poke.scratch_bytes = 64;
  Builder b;
  const Graph graph = finish({floats(b, {16}) + 1.0});
  Schedule schedule{{{Buffer::Kind::Input}, {Buffer::Kind::Output}, {.bytes = 64}}};
  schedule.kernels.push_back({.slots = {{0}, {1}, {2}}});
  cpu::Jit jit(cpu::host_target());
  cpu::GuardedRuns runs(graph, schedule, {jit}, 1);
  runs.add(poke, schedule.kernels, 2);
  const Call call(graph);
  for (poke.slot = -1; poke.slot < 3; ++poke.slot) {
    for (const int place : {0, 63, -1, 64}) {
      poke.place = place;
      if (place == 0 || place == 63) {
        runs.run(call.inputs, {}, 2);
      } else {
        EXPECT_DEATH(runs.run(call.inputs, {}, 2), "") << poke.slot << ' ' << place;
      }
    }
  }
}

TEST(CpuFaults, ACompilerOutlivesAnInterrupt) {
  static int polls_left = 0;
  Interruptible::set_check([] { return --polls_left == 0; });
  int interrupts = 0;
  for (int poll = 1; interrupts == poll - 1; ++poll) {
    const Graph graph = layers(-poll);
    const auto compiler = cpu::make_compiler(host());
    polls_left = poll;
    try {
      const Interruptible interruptible;
      compiler->compile(graph);
    } catch (const Interrupted&) {
      ++interrupts;
    }
    expect_right(*compiler->compile(graph), graph);
  }
  Interruptible::set_check(nullptr);
  EXPECT_GT(interrupts, 5);
}

}  // namespace
}  // namespace glow::testing
