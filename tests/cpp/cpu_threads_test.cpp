#include <thread>

#include "tests/cpp/cpu_harness.h"

namespace glow::testing {
namespace {

Graph layers(int64_t rows, double shift) {
  Builder b;
  const Value x = floats(b, {1, 32, rows, 16});
  const Value image = conv(x, weights(b, {1, 32, 32, 3, 3}), 1, 1);
  const Value live = floats(b, {16, 48}, Binding::Live);
  const Value product = b.add(op::MatMul{}, {reshape(image, {32 * rows, 16}), live});
  return finish({softmax(product + shift, 1)});
}

// They share machine code, the disk cache and the arenas. Under TSan this shows more than answers.
TEST(CpuThreads, CompileRunAndDropSideBySide) {
  const Graph common = layers(16, 0);
  Arrays ordinary = random_inputs(common), blank = ordinary;
  blank[0] = array_of(blank[0].type(), Numbers(blank[0].size()));
  blank[0].set(0, 1.0);  // Winograd's algorithm gives this one up.
  blank[2] = random_inputs(common, 1)[2];
  const auto shared = cpu::make_compiler(host())->compile(common);
  const auto expected = [&](const Arrays& inputs) {
    return run(cpu::make_compiler, common, inputs).value()[0];
  };
  const std::array cases{std::pair(ordinary, expected(ordinary)),
                         std::pair(blank, expected(blank))};

  const auto work = [&](int rank) {
    for (int turn = 0; turn < 6; ++turn) {
      const auto& [inputs, answer] = cases[(rank + turn) % 2];
      EXPECT_TRUE(close(run(*shared, common, inputs, 1 + turn % 3).value()[0], answer, 1e-4));
      EXPECT_TRUE(matches_interpreter(cpu::make_compiler, layers(2 + turn, rank % 2), 1e-4));
    }
  };
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int rank = 0; rank < 4; ++rank) threads.emplace_back(work, rank);
}

}  // namespace
}  // namespace glow::testing
