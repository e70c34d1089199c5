#include <array>
#include <atomic>
#include <thread>

#include "tests/cpp/harness.h"
#include "torch_glow/kernels/body_builder.h"
#include "torch_glow/kernels/parameters.h"
#include "torch_glow/runtime/recycler.h"
#include "torch_glow/runtime/stack.h"
#include "torch_glow/runtime/tasks.h"

namespace glow::testing {
namespace {

TEST(Tasks, EachRunsOnceAndAnExceptionReachesTheCaller) {
  for (const int threads : {1, 3, 16}) {
    std::vector<std::atomic<int>> runs(10);
    run_tasks(host(), threads, runs.size(), [&](size_t i) { ++runs[i]; });
    for (const auto& count : runs) EXPECT_EQ(count, 1);
    EXPECT_THROW(run_tasks(host(), threads, 12, [&](size_t i) { runs.at(i) = 0; }),
                 std::out_of_range);
  }
}

int stack_depth(int frames) {
  std::array<volatile char, 1000> frame{};
  if (frames == 0) throw std::out_of_range("the bottom");
  return stack_depth(frames - 1) + frame[0] + 1;
}

TEST(Stack, IsAsLargeAsAskedAndPassesExceptionsOn) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "sanitizers do not follow a change of stacks";
#endif
  constexpr int64_t kBytes = 32 << 20;
  const auto descend = [] { with_stack(kBytes, [] { stack_depth(20'000); }); };
  EXPECT_THROW(with_stack(kBytes, descend), std::out_of_range);
}

TEST(NumberHistory, AKernelThatChangesLateChangesOnce) {
  NumberHistory history;
  const auto code_for = [&](int64_t rows, int64_t columns) {
    BodyBuilder b;
    b.body.outer = {b.variable(rows), b.variable(columns)};
    const Index at = flatten(b.body.outer);
    b.store(1, at, b.load(0, DType::F32, at));
    history.start_plan();
    return key_of(history.generalize(b.body, false).body);
  };
  const std::string fixed = code_for(8, 16);
  EXPECT_EQ(code_for(8, 16), fixed);
  const std::string general = code_for(9, 16);
  EXPECT_NE(general, fixed);
  EXPECT_EQ(code_for(10, 24), general);
}

TEST(Recycler, ReusesBlocksWhichMayOutliveIt) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "it is off under AddressSanitizer";
#endif
  Shape survivor;
  {
    const Recycler recycler;
    const void* first = Shape(37).data();
    // malloc would have given these bytes the same block.
    EXPECT_NE(std::vector<char>(37 * sizeof(int64_t) - 1).data(), first);
    survivor = Shape(37, 5);
    EXPECT_EQ(survivor.data(), first);
  }
  std::jthread([moved = std::move(survivor)] { EXPECT_EQ(moved, Shape(37, 5)); });
}

}  // namespace
}  // namespace glow::testing
