// Each generated kernel and library call against the Interpreter, on both emulated devices.
#include <cmath>

#include "backends/interpreter/backend.h"
#include "tests/cpp/cuda_harness.h"

namespace glow::testing {
namespace {

using enum ScalarOp;

class CudaKernels : public Emulated, public ::testing::WithParamInterface<int> {
 protected:
  void SetUp() override {
    Emulated::SetUp();
    selection.device = GetParam();
  }

  Value input(DType dtype, Shape shape) { return add_input(b, {dtype, std::move(shape)}); }

  // Also expects so many calls of libraries in each run.
  ::testing::AssertionResult agrees_with_calls(int64_t calls, const std::vector<Value>& outputs) {
    const Graph graph = finish(outputs);
    const Arrays inputs = random_inputs(graph);
    const int64_t before = controls.library_calls;
    const Arrays actual = run(make_compiler, graph, inputs).value();
    if (const int64_t made = controls.library_calls - before; made != calls)
      return ::testing::AssertionFailure() << made << " calls of libraries";
    const Arrays expected = run(interpreter::make_compiler, graph, inputs).value();
    for (size_t i = 0; i < actual.size(); ++i) {
      if (auto result = close(actual[i], expected[i], 1e-5); !result) return result;
    }
    return ::testing::AssertionSuccess();
  }

  Builder b;
};

INSTANTIATE_TEST_SUITE_P(Device, CudaKernels, ::testing::Values(0, 1));

TEST_P(CudaKernels, PointwiseInVectorsAndOutOfStep) {
  const Value x = floats(b, {6, 40});
  const Value halves = concat({-slice(x, 1, 20, 20), slice(x, 1, 0, 20)}, 1);
  EXPECT_TRUE(agrees(
      {cast(gelu(halves * floats(b, {40})), DType::F16),
       slice(x, 1, 1, 36) + slice(x, 1, 39, 36, -1), pad(floats(b, {5, 7}), {1, 2}, {0, 3}, 2.0)},
      1e-3));
}

TEST_P(CudaKernels, TranspositionsGoInPatches) {
  EXPECT_TRUE(agrees({transpose(floats(b, {3, 50, 36}), 1, 2) + floats(b, {3, 36, 50}),
                      transpose(input(DType::BF16, {40, 19}), 0, 1)}));
}

TEST_P(CudaKernels, RowsShareWhatTheyLoadWithAStride) {
  const Value corners = transpose(floats(b, {260, 2}), 0, 1);
  EXPECT_TRUE(
      agrees({minimum(slice(corners, 0, 0, 1) * slice(corners, 0, 1, 1), floats(b, {133, 1}))}));
}

TEST_P(CudaKernels, EveryFunctionOfFloats) {
  for (DType dtype : {DType::F32, DType::F64}) {
    Builder fresh;
    const Value x = add_input(fresh, {dtype, {61}}) * 3, y = add_input(fresh, {dtype, {61}});
    std::vector<Value> outputs;
    for (size_t i = 0; i < std::size(kScalarOps); ++i) {
      const auto op = static_cast<ScalarOp>(i);
      if (info(op).domain != Domain::Float && op != Rem) continue;
      outputs.push_back(info(op).arity == 1 ? apply(op, x) : apply(op, {x, y}));
    }
    EXPECT_TRUE(agrees(outputs, dtype == DType::F32 ? 1e-5 : 1e-12));
  }
}

TEST_P(CudaKernels, RowsOfEveryLength) {
  for (const Shape& shape : {Shape{70, 5}, Shape{9, 133}, Shape{24, 768}, Shape{2, 9001}}) {
    Builder fresh;
    const Value x = floats(fresh, shape);
    EXPECT_TRUE(agrees({softmax(normalize(x, {1}, 1e-5), 1)})) << Listed{shape};
  }
}

TEST_P(CudaKernels, ColumnsAndWholeTensors) {
  const Value x = floats(b, {2, 300, 24}), whole = floats(b, {70001});
  EXPECT_TRUE(agrees({softmax(x, 1), reduce(Max, floats(b, {2100, 37}), {0}),
                      matmul(reshape(whole, {1, 70001}), reshape(whole, {70001, 1})),
                      reduce(Min, input(DType::I8, {3, 50, 7}), {1, 2})}));
}

TEST_P(CudaKernels, PoolsAndGathers) {
  const Value image = pad(floats(b, {1, 8, 9, 9}), {0, 0, 1, 1}, {0, 0, 1, 1}, -INFINITY);
  const Value places = broadcast(reshape(input(DType::I64, {5}), {5, 1}), {5, 12});
  EXPECT_TRUE(agrees({reduce(Max, windows(windows(image, 2, 5, 2, 3), 3, 5, 2, 3), {4, 5}),
                      b.add(op::Gather{{op::kIndexed, 1}}, {floats(b, {6, 12}), places})}));
}

TEST_P(CudaKernels, SmallProductsTakeTheirEpilogues) {
  for (const Shape& size :
       {Shape{1, 64, 40}, Shape{3, 17, 9}, Shape{16, 200, 36}, Shape{150, 24, 100}}) {
    Builder fresh;
    const Value product = matmul(floats(fresh, {size[0], size[1]}),
                                 transpose(weights(fresh, {size[2], size[1]}), 0, 1));
    const Graph graph = finish({maximum(product + weights(fresh, {size[2]}), 0)});
    EXPECT_TRUE(matches_interpreter(make_compiler, graph)) << Listed{size};
    EXPECT_EQ(make_compiler()->compile(graph)->kernels().size(), 1);
  }
}

TEST_P(CudaKernels, ProductsOfEveryType) {
  std::vector<Value> outputs;
  for (DType dtype : {DType::F16, DType::BF16, DType::F64})
    outputs.push_back(matmul(input(dtype, {2, 37, 72}), input(dtype, {2, 72, 35})));
  EXPECT_TRUE(agrees(outputs));
}

TEST_P(CudaKernels, DeepProductsGoRoundTheRingAndOverAClustersBlocks) {
  for (DType dtype : {DType::F32, DType::F16}) {
    Builder fresh;
    const auto matrix = [&](const Shape& shape) { return add_input(fresh, {dtype, shape}); };
    EXPECT_TRUE(agrees({matmul(matrix({20, 4104}), transpose(matrix({24, 4104}), 0, 1)),
                        matmul(matrix({70, 1000}), matrix({1000, 56}))}));
  }
}

TEST_P(CudaKernels, EqualProductsOfOneOperandAreOneLaunch) {
  const Value x = floats(b, {20, 64});
  const auto layer = [&] { return matmul(x, weights(b, {64, 48})) + weights(b, {48}); };
  const Graph graph = finish({layer(), layer(), layer()});
  EXPECT_TRUE(matches_interpreter(make_compiler, graph));
  EXPECT_EQ(make_compiler()->compile(graph)->kernels().size(), 1);
}

TEST_P(CudaKernels, ConvolutionsOfEveryGeometry) {
  const auto layer = [&](DType dtype, const Shape& image, const Shape& filters, int64_t stride,
                         int64_t padding, int64_t dilation = 1) {
    return maximum(conv(input(dtype, image), input(dtype, filters), stride, padding, dilation), 0);
  };
  EXPECT_TRUE(agrees({layer(DType::F32, {2, 3, 11, 9}, {1, 20, 3, 5, 5}, 2, 2),
                      layer(DType::F16, {1, 16, 7, 7}, {1, 40, 16, 3, 3}, 1, 1),
                      layer(DType::F32, {1, 12, 9, 8}, {3, 5, 4, 3, 2}, 1, 2, 2),
                      layer(DType::F32, {2, 20, 9, 9}, {20, 1, 1, 3, 3}, 2, 1),
                      layer(DType::F32, {2, 6, 21}, {3, 2, 2, 4}, 3, 0)}));
}

TEST_P(CudaKernels, BiasAndResidualGoToTheLibrary) {
  prefer_libraries();
  const Value product = matmul(floats(b, {2, 65, 190}), transpose(weights(b, {180, 190}), 0, 1));
  const Graph graph = finish({floats(b, {2, 65, 180}) + (product + weights(b, {180}))});
  EXPECT_TRUE(matches_interpreter(make_compiler, graph));
  const std::vector<KernelInfo> kernels = make_compiler()->compile(graph)->kernels();
  ASSERT_EQ(kernels.size(), 1);
  EXPECT_TRUE(kernels[0].name.starts_with("cuBLASLt"));
}

TEST_P(CudaKernels, TheLibraryReadsViewsInPlace) {
  prefer_libraries();
  const Value heads = transpose(reshape(input(DType::F16, {2, 130, 3, 44}), {2, 130, 3, 44}), 1, 2);
  const Value shifted = slice(floats(b, {170, 171}), 1, 1, 169);
  EXPECT_TRUE(agrees_with_calls(3, {maximum(matmul(heads, transpose(heads, 2, 3)), 0),
                                    matmul(shifted, floats(b, {169, 160}))}));
}

TEST_P(CudaKernels, LargeConvolutionsGoToTheLibraries) {
  prefer_libraries();
  const Value x = floats(b, {2, 48, 14, 14});
  EXPECT_TRUE(agrees_with_calls(
      3, {maximum(conv(x, weights(b, {2, 32, 24, 3, 3}), 1, 1), 0),
          conv(x, weights(b, {1, 230, 48, 1, 1}), 1, 0) + per_channel(weights(b, {230}), 4),
          conv(floats(b, {1, 60, 900}), weights(b, {1, 40, 60, 5}), 2, 1, 2)}));
}

TEST_P(CudaKernels, HalfConvolutionsGoToTheLibraryOnlyIfTheirSumsAreRounded) {
  prefer_libraries();
  // Sums of small integers are exact, so they round alike in any order.
  const auto whole = [&](const Shape& shape) { return cast(input(DType::I8, shape), DType::BF16); };
  const auto layer = [&] { return conv(whole({1, 48, 14, 14}), whole({1, 56, 48, 3, 3}), 1, 1); };
  EXPECT_TRUE(agrees_with_calls(
      1, {permute(cast(layer(), DType::BF16), {0, 2, 3, 1}), permute(layer() * 2, {0, 2, 3, 1})}));
}

TEST_P(CudaKernels, WhatFollowsALargeHalfProductJoinsTheNextKernel) {
  prefer_libraries();
  const Value product = matmul(input(DType::F16, {130, 190}), input(DType::F16, {190, 180}));
  const Graph graph = finish({normalize(gelu(product + floats(b, {180})), {1}, 1e-5)});
  EXPECT_TRUE(matches_interpreter(make_compiler, graph));
  EXPECT_EQ(make_compiler()->compile(graph)->kernels().size(), 2);
}

TEST_P(CudaKernels, SmallIndependentKernelsAreOneLaunch) {
  std::vector<Value> parts;
  for (int64_t width : {4, 8, 8, 3, 8}) parts.push_back(floats(b, {6, width}) * width);
  const Graph graph = finish({softmax(concat(parts, 1), 1), softmax(floats(b, {1, 5}), 1)});
  EXPECT_TRUE(matches_interpreter(make_compiler, graph));
  EXPECT_LE(make_compiler()->compile(graph)->kernels().size(), 3);
}

TEST_P(CudaKernels, WhatALibraryRefusesIsGenerated) {
  prefer_libraries();
  controls.refuse_library_work = true;
  EXPECT_TRUE(agrees_with_calls(
      0, {conv(floats(b, {1, 48, 14, 14}), weights(b, {1, 52, 48, 3, 3}), 1, 1)}));
}

TEST_P(CudaKernels, Attention) {
  const Value hidden = where(lt(floats(b, {2, 9, 1}), 0.5), floats(b, {2, 9, 140}), -INFINITY);
  const Value masked = b.add(op::Attention{0.3}, {floats(b, {2, 9, 10}), floats(b, {1, 140, 10}),
                                                  floats(b, {2, 140, 133}), hidden});
  const Value x = input(DType::F16, {135, 16}), wide = floats(b, {5, 260});
  EXPECT_TRUE(agrees({masked, b.add(op::Attention{1, true}, {x, x, x}) * 2,
                      b.add(op::Attention{0.1, true}, {wide, wide, wide})}));
}

TEST_P(CudaKernels, Recurrences) {
  const auto layer = [&](op::Cell cell, int64_t rows, int64_t width) {
    const int64_t gates = gate_count(cell);
    return b.add(op::Recurrence{cell},
                 {slice(floats(b, {11, rows, gates, width}), 0, 10, 11, -1),
                  floats(b, {gates, width, width}) * 0.3, floats(b, {gates, width}),
                  floats(b, {rows, state_count(cell), width})});
  };
  EXPECT_TRUE(agrees(
      {layer(op::Cell::Lstm, 1, 16), layer(op::Cell::Gru, 9, 6), layer(op::Cell::Relu, 2, 3)}));
}

TEST_P(CudaKernels, ScansAndSorts) {
  const Value ties = input(DType::I32, {2, 700});
  EXPECT_TRUE(agrees({b.add(op::Scan{Add, 1}, {floats(b, {2, 3100})}),
                      b.add(op::Scan{Max, 0}, {input(DType::I16, {9, 40})}),
                      b.add(op::ArgSort{1, 600, true}, {ties}),
                      b.add(op::ArgSort{0, 7, false}, {apply(Sqrt, floats(b, {7, 3}))})}));
}

TEST_P(CudaKernels, Scatters) {
  const Value places = input(DType::I64, {40, 3});
  const auto scatter = [&](DType dtype, std::optional<ScalarOp> combine) {
    return b.add(op::Scatter{{op::kIndexed, 1}, combine},
                 {input(dtype, {9, 3}), input(dtype, {40, 3}), places});
  };
  EXPECT_TRUE(agrees({scatter(DType::F16, std::nullopt), scatter(DType::F32, Add),
                      scatter(DType::F64, Max), scatter(DType::I8, Mul)}));
}

}  // namespace
}  // namespace glow::testing
