#include "quantization/use_integers.h"

#include <algorithm>
#include <cmath>

#include "backends/interpreter/backend.h"
#include "tests/cpp/harness.h"
#include "torch_glow/ir/quantized.h"

namespace glow::testing {
namespace {

Value rounded(Value x, double scale, int64_t zero_point, int64_t least = 0, int64_t most = 255) {
  Builder& b = *x.builder;
  return dequantize(quantize(x, b.fill(scale, DType::F32), b.fill(zero_point, DType::I32), least,
                             most, Rounding::ThenShift));
}

// With a scale for each index of `axis`.
Value rounded_weights(Builder& b, Shape shape, size_t axis) {
  Shape along(shape.size(), 1);
  along[axis] = shape[axis];
  const Value source = weights(b, std::move(shape));
  const Value scale = (weights(b, along) + 2) / 100;
  return dequantize(
      quantize(source, scale, b.fill(int64_t{0}, DType::I32), -128, 127, Rounding::ThenShift));
}

// The dtypes of the last contraction's operands, after checking that the results stay the same.
std::pair<DType, DType> converted(Value result) {
  const Graph graph = finish({result}), rewritten = use_integers(graph, {});
  const Arrays inputs = random_inputs(graph);
  EXPECT_TRUE(close(run(interpreter::make_compiler, rewritten, inputs).value()[0],
                    run(interpreter::make_compiler, graph, inputs).value()[0], 1e-5));
  const auto product = std::find_if(rewritten.nodes.rbegin(), rewritten.nodes.rend(),
                                    [](const Node& n) { return n.is<op::MatMul, op::Conv>(); });
  return {rewritten[product->operands[0]].type.dtype, rewritten[product->operands[1]].type.dtype};
}

constexpr std::pair kIntegers{DType::U8, DType::I8}, kFloats{DType::F32, DType::F32};

Value max_pool(Value x, int64_t padding) {
  x = pad(x, {0, 0, padding, 0}, {0, 0, padding, 0}, -INFINITY);
  const Value all = windows(x, 2, x.extent(2) - 1, 1, 2);
  const Value best = reduce(ScalarOp::Max, all, {4});
  return reshape(best, {x.extent(0), x.extent(1), x.extent(2) - 1, x.extent(3)});
}

TEST(UseIntegers, CodesPassThroughViewsReluPaddingAndPools) {
  Builder b;
  Value x = maximum(rounded(floats(b, {1, 8, 6, 5}), 0.01, 100), 0);
  x = pad(max_pool(transpose(x, 2, 3), 1), {0, 0, 1, 0}, {0, 0, 0, 2}, 0.0);
  EXPECT_EQ(converted(conv(x, rounded_weights(b, {1, 4, 8, 3, 3}, 1), 1, 1)), kIntegers);
}

TEST(UseIntegers, OnlyPartsOnOneGridAreJoinedAsCodes) {
  for (const double scale : {0.01, 0.02}) {
    Builder b;
    const Value x = floats(b, {3, 8});
    const Value both = concat({rounded(x, 0.01, 100), rounded(-x, scale, 100)}, 0);
    EXPECT_EQ(converted(matmul(both, rounded_weights(b, {8, 5}, 1))).first,
              scale == 0.01 ? DType::U8 : DType::F32);
  }
}

TEST(UseIntegers, SignedCodesAreMoved) {
  Builder b;
  const Value x = rounded(floats(b, {1, 8, 6, 5}), 0.01, -3, -128, 127);
  EXPECT_EQ(converted(conv(x, rounded_weights(b, {1, 4, 8, 3, 3}, 1), 2, 1)), kIntegers);
}

TEST(UseIntegers, AWindowOfOnlyPaddingStaysMinusInfinity) {
  Builder b;
  const Value x = max_pool(rounded(floats(b, {1, 1, 6, 5}), 0.01, 100), 2);
  EXPECT_EQ(converted(conv(x, rounded_weights(b, {1, 4, 1, 1, 1}, 1), 1, 0)), kFloats);
}

TEST(UseIntegers, AScaleAlongTheDepthStaysInFloats) {
  Builder b;
  const Value x = rounded(floats(b, {3, 8}), 0.01, 100);
  EXPECT_EQ(converted(matmul(x, rounded_weights(b, {8, 5}, 0))), kFloats);
}

TEST(UseIntegers, WeightsAloneStayNarrow) {
  Builder b;
  const Value x = floats(b, {3, 8});
  EXPECT_EQ(converted(matmul(x, transpose(rounded_weights(b, {5, 8}, 0), 0, 1))),
            std::pair(DType::F32, DType::I8));
}

TEST(UseIntegers, DepthwiseConvolutionsStayInFloats) {
  Builder b;
  const Value x = rounded(floats(b, {1, 8, 6, 5}), 0.01, 100);
  EXPECT_EQ(converted(conv(x, rounded_weights(b, {8, 1, 1, 3, 3}, 0), 1, 1)), kFloats);
}

TEST(UseIntegers, CodesThatWouldMisleadAreNotMoved) {
  for (const auto& [scale, zero_point] : {std::pair(0.1, 256), {-0.1, 5}}) {
    Builder b;
    const Value x = maximum(rounded(floats(b, {3, 8}), scale, zero_point), 0);
    EXPECT_EQ(converted(matmul(x, rounded_weights(b, {8, 5}, 1))).first, DType::F32);
  }
}

TEST(UseIntegers, AnOffsetThatWouldOverflowTheSumsStaysInFloats) {
  Builder b;
  const Value x = dequantize({add_input(b, {DType::U8, {3, 8}}), b.fill(0.5, DType::F32),
                              b.fill(int64_t{1} << 28, DType::I32)});
  EXPECT_EQ(converted(matmul(x, rounded_weights(b, {8, 5}, 1))).first, DType::F32);
}

TEST(UseIntegers, ALiveScaleIsCheckedInEachCall) {
  Builder b;
  const Value x = floats(b, {1}), scale = floats(b, {}, Binding::Live);
  const Quantized codes =
      quantize(x, scale, b.fill(int64_t{3}, DType::I32), 0, 255, Rounding::ThenShift);
  const Graph graph = use_integers(finish({maximum(dequantize(codes), 0)}), {});
  for (const double sign : {1, -1}) {
    const Arrays inputs{array_of({DType::F32, {1}}, {1}), array_of({DType::F32, {}}, {sign})};
    EXPECT_EQ(run(interpreter::make_compiler, graph, inputs).has_value(), sign > 0);
  }
}

TEST(UseIntegers, PlainBytesTimesAnyFactorNeedNoCheck) {
  Builder b;
  const Value bytes = cast(add_input(b, {DType::U8, {4}}), DType::F32);
  const Value scaled = bytes * floats(b, {}, Binding::Live);
  EXPECT_TRUE(use_integers(finish({maximum(scaled, 0)}), {}).checks.empty());
}

}  // namespace
}  // namespace glow::testing
