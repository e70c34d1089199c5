#include <algorithm>
#include <cmath>

#include "tests/cpp/cpu_harness.h"

namespace glow::testing {
namespace {

// `filters` is [G, O, C, window...].
Value weight_gradient(Value x, const Shape& filters, int64_t stride, int64_t padding) {
  Builder& b = *x.builder;
  const Value result = conv(x, b.fill(0.0, DType::F32, filters), stride, padding);
  const op::WeightGradient gradient{
      *result.node().as<op::Conv>(), filters[0], {filters.begin() + 3, filters.end()}};
  return b.add(gradient, {x, floats(b, result.shape())});
}

bool uses_winograd(MakeCompiler backend, const Graph& graph) {
  return std::ranges::any_of(backend(host())->compile(graph)->kernels(), [](const auto& kernel) {
    return kernel.name.find("winograd") != std::string::npos;
  });
}

TEST(CpuWeightGradient, AgreesForEveryWidthOfGroup) {
  for (const Shape& filters : {Shape{1, 75, 3, 5, 5}, Shape{1, 150, 700, 1, 1},
                               Shape{3, 5, 7, 2, 3}, Shape{43, 1, 1, 3, 3}, Shape{2, 1, 1, 7, 7}}) {
    Builder b;
    const Value x = floats(b, {3, filters[0] * filters[2], 19, 22});
    EXPECT_TRUE(cpu_agrees({weight_gradient(x, filters, 2, filters[3] / 2)})) << Listed{filters};
  }
}

TEST(CpuWeightGradient, WinogradLeavesNaNsInTheirOwnTaps) {
  const Shape input{3, 32, 21, 26};
  Builder b;
  const Graph graph = finish({weight_gradient(floats(b, input), {1, 56, 32, 3, 3}, 1, 1)});
  ASSERT_TRUE(uses_winograd(make_avx2_shaped, graph));
  Arrays inputs = random_inputs(graph);
  EXPECT_TRUE(matches_interpreter(make_avx2_shaped, graph, inputs));
  Numbers pixels = numbers(inputs[0]);
  pixels[0] = NAN;
  inputs[0] = array_of({DType::F32, input}, pixels);
  EXPECT_TRUE(matches_interpreter(make_avx2_shaped, graph, inputs));
}

TEST(CpuConv, WinogradTransformsChangingWeightsOfAnySize) {
  for (const Shape& input : {Shape{2, 24, 21, 26}, Shape{6, 200, 8, 11}}) {
    Builder b;
    const Value x = floats(b, input);
    const Graph graph = finish({maximum(conv(x, floats(b, {1, 139, input[1], 3, 3}), 1, 1), -1)});
    ASSERT_TRUE(uses_winograd(make_avx2_shaped, graph));
    Arrays inputs = random_inputs(graph);
    Numbers pixels = numbers(inputs[0]);
    pixels.back() = INFINITY;
    inputs[0] = array_of({DType::F32, input}, pixels);
    // Over 200 channels, the worst error of a tile of 4 is near 2e-5.
    EXPECT_TRUE(matches_interpreter(make_avx2_shaped, graph, inputs, 5e-5)) << Listed{input};
  }
}

TEST(CpuReduce, SiblingsShareTheirPassOverMemory) {
  for (const auto& [rows, kernels] : {std::pair{50, 1}, std::pair{4096, 3}}) {
    Builder b;
    const Value x = floats(b, {rows, 64}), weighted = x * floats(b, {rows, 64});
    const Value first = reduce(ScalarOp::Add, x, {0});
    EXPECT_TRUE(cpu_agrees_in(kernels, {first, reduce(ScalarOp::Add, weighted, {0})})) << rows;
  }
}

}  // namespace
}  // namespace glow::testing
