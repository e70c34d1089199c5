#include <cmath>

#include "backends/interpreter/backend.h"
#include "tests/cpp/cpu_harness.h"
#include "torch_glow/runtime/counters.h"

namespace glow::testing {
namespace {

TEST(CpuMatMul, TakesItsEpilogueAtEverySize) {
  for (const Shape& size : {Shape{1, 64, 128}, Shape{2, 5, 3}, Shape{3, 17, 100},
                            Shape{7, 1100, 33}, Shape{49, 30, 16}, Shape{301, 600, 530}}) {
    const int64_t rows = size[0], depth = size[1], columns = size[2];
    Builder b;
    const Value product =
        matmul(floats(b, {rows, depth}), transpose(weights(b, {columns, depth}), 0, 1));
    const Value first = maximum(product + weights(b, {columns}) + floats(b, {rows, columns}), 0);
    EXPECT_TRUE(cpu_agrees_in(2, {gelu(matmul(first, weights(b, {columns, 19})))})) << Listed{size};
  }
}

TEST(CpuMatMul, BatchesBroadcastAndViewsAreReadInPlace) {
  Builder b;
  const Value heads = transpose(reshape(floats(b, {2, 9, 30}), {2, 9, 3, 10}), 1, 2);
  const Value scores = matmul(heads, transpose(heads, 2, 3));
  EXPECT_TRUE(cpu_agrees({transpose(matmul(scores, floats(b, {1, 3, 9, 21})), 1, 2) * 2,
                          matmul(heads, floats(b, {10, 1})),
                          matmul(floats(b, {1, 70}), floats(b, {70, 45}))}));
}

TEST(CpuMatMul, DoublesAndHalves) {
  for (DType dtype : {DType::F64, DType::F16, DType::BF16}) {
    Builder b;
    const Value x = add_input(b, {dtype, {29, 50}});
    EXPECT_TRUE(cpu_agrees({matmul(x, add_input(b, {dtype, {50, 37}}, Binding::Frozen))})) << dtype;
  }
}

struct ConvCase {
  Shape input, filters;
  int64_t stride = 1, padding = 0, dilation = 1;
};

TEST(CpuConv, EveryGeometry) {
  const std::vector<ConvCase> cases{
      {{2, 3, 23, 29}, {1, 20, 3, 7, 7}, 2, 3},    {{1, 16, 14, 14}, {1, 32, 16, 3, 3}, 1, 1},
      {{2, 24, 9, 9}, {1, 17, 24, 1, 1}, 2},       {{1, 600, 5, 5}, {1, 70, 600, 3, 3}, 1, 1},
      {{1, 12, 13, 11}, {3, 5, 4, 3, 2}, 1, 2, 2}, {{3, 10, 50}, {1, 9, 10, 5}, 3},
      {{1, 9, 5, 6, 7}, {1, 8, 9, 3, 3, 3}, 1, 1}, {{2, 20, 28, 28}, {20, 1, 1, 3, 3}, 1, 1},
      {{1, 5, 19, 23}, {5, 1, 1, 5, 5}, 2, 2},     {{1, 16, 7, 7}, {16, 1, 1, 7, 7}, 1, 3},
      {{2, 9, 40}, {9, 1, 1, 4}, 1, 9, 3},         {{1, 8, 4, 5, 6}, {8, 1, 1, 3, 3, 3}, 1, 1},
      {{1, 4, 3, 3}, {1, 4, 4, 1, 1}, 1, 2},       {{2, 6, 5, 41}, {2, 3, 3, 3, 3}, 1, 2, 2},
      {{2, 40, 19, 21}, {1, 35, 40, 3, 3}, 1, 0},  {{2, 48, 11, 19}, {6, 8, 8, 3, 3}, 2, 1},
      {{1, 32, 9, 21}, {8, 4, 4, 3, 3}, 1, 1},     {{1, 16, 30}, {8, 2, 2, 5}, 2, 2},
      {{1, 100, 7, 7}, {100, 1, 1, 5, 5}, 1, 2}};
  for (const ConvCase& test : cases) {
    Builder b;
    const Value x = floats(b, test.input);
    const Value y = conv(x, weights(b, test.filters), test.stride, test.padding, test.dilation);
    EXPECT_TRUE(cpu_agrees({silu(y + per_channel(weights(b, {y.extent(1)}), y.rank()))}))
        << Listed{test.filters};
  }
}

TEST(CpuConv, HalvesAreReadWhereTheyLie) {
  for (DType dtype : {DType::F16, DType::BF16}) {
    Builder b;
    // Fewer than 32 channels of BF16 are copied along with their padding.
    const Value x = permute(add_input(b, {dtype, {2, 9, 11, 36}}), {0, 3, 1, 2});
    const auto filters = [&](Shape shape) {
      return add_input(b, {dtype, std::move(shape)}, Binding::Frozen);
    };
    const Value dense = conv(x, filters({1, 13, 36, 3, 3}), 1, 1);
    const Value rows =
        reshape(permute(conv(x, filters({36, 1, 1, 3, 3}), 1, 1), {0, 2, 3, 1}), {2, 99, 36});
    EXPECT_TRUE(cpu_agrees_in(2, {dense, rows}));

    Builder c;
    const Value q = add_input(c, {dtype, {3, 11, 21}});
    EXPECT_TRUE(cpu_agrees_in(1, {c.add(op::Attention{0.3}, {q, q, q})}));
  }
}

TEST(CpuConv, WinogradAgreesAndLeavesNaNsWhereTheyBelong) {
  for (const Shape& input :
       {Shape{1, 64, 28, 28}, Shape{3, 50, 13, 18}, Shape{1, 256, 7, 7}, Shape{1, 48, 2, 90}}) {
    Builder b;
    const Value x = floats(b, input);
    const Value y = conv(x, weights(b, {1, 75, input[1], 3, 3}), 1, 1);
    const Graph graph = finish({maximum(y + floats(b, y.shape()), -1)});
    const std::vector<KernelInfo> kernels = make_avx2_shaped(host())->compile(graph)->kernels();
    EXPECT_NE(kernels[1].name.find("winograd"), std::string::npos) << kernels[1].name;
    Arrays inputs = random_inputs(graph);
    EXPECT_TRUE(matches_interpreter(make_avx2_shaped, graph, inputs)) << Listed{input};

    for (double poison : {NAN, INFINITY}) {
      Numbers pixels = numbers(inputs[0]);
      pixels[input[3] + 3] = poison;
      inputs[0] = array_of({DType::F32, input}, pixels);
      EXPECT_TRUE(matches_interpreter(make_avx2_shaped, graph, inputs)) << Listed{input} << poison;
    }
  }
}

TEST(CpuConv, WinogradKeepsZerosWholeNumbersAndTheNeighboursOfOutliers) {
  const TensorType image{DType::F32, {1, 32, 24, 24}}, filters{DType::F32, {1, 32, 32, 3, 3}};
  Builder b;
  const Value x = add_input(b, image);
  const Graph graph = finish({conv(x, add_input(b, filters, Binding::Live), 1, 1)});
  const auto executable = make_avx2_shaped(host())->compile(graph);
  ASSERT_NE(executable->kernels()[1].name.find("winograd"), std::string::npos);
  const auto expect_close = [&](const Arrays& inputs, double tolerance) {
    const Numbers actual = numbers(run(*executable, graph, inputs, 2).value()[0]);
    const Numbers expected = numbers(run(interpreter::make_compiler, graph, inputs).value()[0]);
    for (size_t i = 0; i < actual.size(); ++i) {
      ASSERT_NEAR(actual[i], expected[i],
                  expected[i] == 0 ? 0 : tolerance * (1 + std::abs(expected[i])));
    }
  };
  const Arrays random = random_inputs(graph);
  Numbers holed = numbers(random[0]), spiked = holed, counts = holed;
  for (size_t i = 0; i < holed.size(); ++i) {
    holed[i] *= i % 24 > 9 ? 0 : 1;
    counts[i] = counts[i] > 0 ? 1 : 0;
  }
  spiked[7 * 24 + 7] = -1e9;
  expect_close({array_of(image, holed), random[1]}, 1e-4);
  expect_close({array_of(image, spiked), random[1]}, 1e-4);
  expect_close({array_of(image, counts), array_of(filters, Numbers(numel(filters.shape), 1))}, 0);
}

TEST(CpuConv, LongAndWidelyPaddedDepthwiseWindowsNeedLittleCode) {
  const int64_t before = counters.kernels_compiled;
  for (const ConvCase& test :
       {ConvCase{{}, {16, 1, 1, 255}, 1, 254}, ConvCase{{}, {16, 1, 1, 3}, 1, 128, 128}}) {
    Builder b;
    const Value x = transpose(floats(b, {1, 300, 16}), 1, 2);
    const Value y = conv(x, weights(b, test.filters), 1, test.padding, test.dilation);
    EXPECT_TRUE(matches_interpreter(cpu::make_compiler, finish({y})));
  }
  EXPECT_LE(counters.kernels_compiled - before, 8);
}

TEST(CpuMatMul, DeepProductsAndLongAttentionStayAccurate) {
  Builder b;
  const Value positive = floats(b, {4, 1 << 18}) + 1;
  const Value keys = b.fill(0.5, DType::F32, {100'000, 4});
  EXPECT_TRUE(
      cpu_agrees({matmul(positive, transpose(positive, 0, 1)),
                  b.add(op::Attention{}, {floats(b, {2, 4}), keys, floats(b, {100'000, 3}) + 1})}));
}

TEST(CpuConstants, FoldingLeavesLaterLayoutsAsTheyWere) {
  Builder b;
  const Value x = permute(floats(b, {1, 8, 8, 16}), {0, 3, 1, 2});
  const Value rows = weights(b, {1, 16, 8, 1});
  const Value positions = rows + weights(b, {1, 16, 1, 8});
  b.output(gt(x, positions), {1024, 1, 128, 16});
  EXPECT_TRUE(cpu_agrees({conv(positions + x, weights(b, {1, 20, 16, 1, 1}), 1, 0)}));
}

Value conv_and_norm(Builder& b, Value x, Shape filters, Binding binding) {
  const Value y = conv(x, floats(b, filters, binding), 1, filters.back() / 2);
  const auto vector = [&] { return floats(b, {y.extent(1)}, binding); };
  const Value mean = vector(), variance = vector() + 2;
  return batch_norm(y, mean, variance, vector(), std::nullopt, 1e-5);
}

TEST(CpuConv, AResidualBlockIsAKernelPerConvolution) {
  Builder b;
  const Value x =
      maximum(conv_and_norm(b, floats(b, {1, 8, 12, 12}), {1, 16, 8, 1, 1}, Binding::Frozen), 0);
  const Value y = maximum(conv_and_norm(b, x, {16, 1, 1, 3, 3}, Binding::Frozen), 0);
  // One more puts the input's channels last.
  EXPECT_TRUE(
      cpu_agrees_in(4, {maximum(conv_and_norm(b, y, {1, 16, 16, 1, 1}, Binding::Frozen) + x, 0)}));
}

TEST(CpuConstants, LiveWeightsArePreparedAgainOnlyWhenTheyChange) {
  Builder b;
  const Graph graph =
      finish({conv_and_norm(b, floats(b, {1, 8, 6, 6}), {1, 16, 8, 3, 3}, Binding::Live)});
  const auto executable = cpu::make_compiler(host())->compile(graph);
  Arrays inputs = random_inputs(graph);
  const auto prepared_by_a_run = [&] {
    const int64_t before = counters.weights_prepared;
    EXPECT_TRUE(close(run(*executable, graph, inputs).value()[0],
                      run(interpreter::make_compiler, graph, inputs).value()[0], 1e-5));
    return counters.weights_prepared - before;
  };
  EXPECT_EQ(prepared_by_a_run(), 2);
  EXPECT_EQ(prepared_by_a_run(), 0);
  inputs[1] = random_inputs(graph, 1)[1];
  EXPECT_EQ(prepared_by_a_run(), 1);
}

TEST(CpuConstants, PlansSharePackedWeights) {
  const auto compiler = cpu::make_compiler(host());
  const int64_t before = counters.weights_prepared;
  std::vector<std::shared_ptr<const Executable>> plans;
  for (int64_t rows : {3, 20, 50}) {
    Builder b;
    const Value x = floats(b, {rows, 24});
    const Graph graph = finish({matmul(x, weights(b, {24, 40}))});
    plans.push_back(compiler->compile(graph));
    EXPECT_TRUE(run(*plans.back(), graph, random_inputs(graph)));
  }
  EXPECT_EQ(counters.weights_prepared - before, 1);
}

TEST(CpuAttention, MasksCausalityAndSharedHeads) {
  for (const Shape& size :
       {Shape{1, 1, 4}, Shape{5, 3, 7}, Shape{16, 16, 32}, Shape{70, 150, 24}}) {
    const int64_t queries = size[0], keys = size[1], features = size[2];
    Builder b;
    const Value q = floats(b, {2, 3, queries, features}), k = floats(b, {2, 1, keys, features}),
                v = floats(b, {2, 1, keys, 18});
    const Value mask =
        where(gt(floats(b, {2, 1, queries, keys}), 0), b.fill(-INFINITY, DType::F32), 0.5);
    EXPECT_TRUE(cpu_agrees({b.add(op::Attention{0.7}, {q, k, v, mask}),
                            b.add(op::Attention{2, true}, {q, k, v}) + 1,
                            b.add(op::Attention{1}, {q, k, v, floats(b, {1, 3, 1, keys})})}))
        << Listed{size};
  }
}

TEST(CpuRecurrence, EveryCell) {
  for (op::Cell cell : {op::Cell::Tanh, op::Cell::Relu, op::Cell::Gru, op::Cell::Lstm}) {
    for (const Shape& size : {Shape{1, 5}, Shape{1, 130}, Shape{15, 37}}) {
      const int64_t batch = size[0], units = size[1], gates = gate_count(cell);
      Builder b;
      const std::vector<Value> operands{
          floats(b, {6, batch, gates, units}), weights(b, {gates, units, units}) / 8,
          weights(b, {gates, units}), floats(b, {batch, state_count(cell), units})};
      EXPECT_TRUE(cpu_agrees({b.add(op::Recurrence{cell}, operands)})) << Listed{size};
    }
  }
}

TEST(CpuRecurrence, Bfloat16WeightsOfAnyWidth) {
  for (op::Cell cell : {op::Cell::Tanh, op::Cell::Gru, op::Cell::Lstm}) {
    for (const Shape& size :
         {Shape{2, 1}, Shape{1, 6}, Shape{1, 301}, Shape{15, 37}, Shape{8, 78}}) {
      const int64_t batch = size[0], units = size[1], gates = gate_count(cell);
      Builder b;
      const std::vector<Value> operands{floats(b, {4, batch, gates, units}),
                                        cast(weights(b, {gates, units, units}) / 32, DType::BF16),
                                        weights(b, {gates, units}),
                                        floats(b, {batch, state_count(cell), units})};
      const Graph graph = finish({b.add(op::Recurrence{cell}, operands)});
      // Only pairs have their states rounded.
      EXPECT_TRUE(matches_interpreter(cpu::make_compiler, graph, 1e-2)) << Listed{size};
      EXPECT_TRUE(matches_interpreter(make_narrowed, graph)) << Listed{size};
    }
  }
}

}  // namespace
}  // namespace glow::testing
