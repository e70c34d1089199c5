// Contractions whose shapes or dtypes take other ways than the usual tiles.
#include <cmath>

#include "tests/cpp/cpu_harness.h"
#include "torch_glow/ir/error.h"

namespace glow::testing {
namespace {

struct Convolution {
  Shape input, filters;
  int64_t stride = 1, padding = 0;
};

TEST(CpuThin, FewFiltersShareTheRowsOfAPlanarImage) {
  const std::vector<Convolution> cases{
      {{1, 1, 9, 77}, {1, 1, 1, 7, 7}, 1, 3},       {{2, 1, 6, 40}, {1, 7, 1, 3, 3}, 1, 1},
      {{1, 5, 7, 70}, {1, 3, 5, 3, 3}, 1, 1},       {{1, 65, 4, 35}, {1, 5, 65, 3, 3}, 1, 1},
      {{1, 64, 4, 35}, {1, 4, 64, 3, 3}, 1, 1},     {{1, 500, 3, 34}, {1, 2, 500, 3, 3}},
      {{2, 12, 5, 50}, {3, 13, 4, 3, 3}, 1, 1},     {{1, 6, 15, 37}, {6, 1, 1, 13, 13}, 1, 6},
      {{1, 3, 4, 5, 33}, {1, 2, 3, 3, 3, 3}, 1, 1}, {{3, 1, 28, 28}, {1, 6, 1, 5, 5}},
      {{1, 67, 3, 37}, {67, 1, 1, 13, 13}, 1, 6},   {{2, 1, 9, 13}, {1, 4, 1, 3, 3}},
      {{1, 1, 7, 33}, {1, 20, 1, 3, 3}, 1, 1}};
  for (const Convolution& test : cases) {
    for (DType dtype : {DType::F32, DType::F16}) {
      Builder b;
      const Value x = add_input(b, {dtype, test.input});
      const Value filters = add_input(b, {dtype, test.filters}, Binding::Live);
      EXPECT_TRUE(cpu_agrees({maximum(conv(x, filters, test.stride, test.padding), -1)}))
          << Listed{test.filters} << dtype;
    }
  }
}

TEST(CpuThin, OnlyTheFilledQuartersOfALastPanelAreMultiplied) {
  for (const DType dtype : {DType::F32, DType::F64, DType::F16, DType::BF16}) {
    for (const Shape& size :
         {Shape{53, 7, 3}, Shape{30, 34, 8}, Shape{5, 801, 12}, Shape{61, 9, 16}, Shape{49, 1, 24},
          Shape{2, 6, 21}, Shape{47, 135, 40}, Shape{31, 18, 85}}) {
      Builder b;
      const Value x = add_input(b, {dtype, {size[0], size[1]}});
      const Value product = matmul(x, add_input(b, {dtype, {size[1], size[2]}}, Binding::Frozen));
      EXPECT_TRUE(cpu_agrees({product + add_input(b, {product.dtype(), {size[2]}})}))
          << Listed{size} << dtype;
    }
  }
}

TEST(CpuThin, AnInfinityStaysInItsRowAtAnOddDepth) {
  for (const DType dtype : {DType::F32, DType::BF16}) {
    for (const Shape& size : {Shape{9, 7, 10}, Shape{9, 131, 300}, Shape{60, 131, 50}}) {
      Builder b;
      const Value x = add_input(b, {dtype, {size[0], size[1]}});
      const Graph graph =
          finish({matmul(x, add_input(b, {dtype, {size[1], size[2]}})),
                  matmul(x, transpose(add_input(b, {dtype, {size[2], size[1]}}), 0, 1))});
      Arrays inputs = random_inputs(graph);
      for (const int64_t i : {size[1], 4 * size[1] - 1}) inputs[0].set(i, HUGE_VAL);
      inputs[2].set(2 * size[1], HUGE_VAL);
      EXPECT_TRUE(matches_interpreter(cpu::make_compiler, graph, inputs)) << Listed{size} << dtype;
    }
  }
}

TEST(CpuThin, DoublesAreReadInPlace) {
  for (const Shape& size : {Shape{9, 530, 11}, Shape{20, 37, 300}, Shape{70, 259, 43}}) {
    for (const Binding binding : {Binding::Activation, Binding::Live}) {
      Builder b;
      const auto input = [&](const Shape& shape) {
        return add_input(b, {DType::F64, shape}, binding);
      };
      const Value x = add_input(b, {DType::F64, {size[0], size[1]}});
      const Value turned = transpose(add_input(b, {DType::F64, {size[1], size[0]}}), 0, 1);
      EXPECT_TRUE(cpu_agrees_in(3, {matmul(x, input({size[1], size[2]})),
                                    matmul(x, transpose(input({size[2], size[1]}), 0, 1)),
                                    matmul(turned, input({size[1], size[2]}))}))
          << Listed{size};
    }
  }
}

#ifdef __x86_64__
TEST(CpuThin, DoublesAreRightWithTwoLanes) {
  Builder b;
  const auto input = [&](const Shape& shape) {
    return add_input(b, {DType::F64, shape}, Binding::Live);
  };
  const auto data = [&](const Shape& shape) { return add_input(b, {DType::F64, shape}); };
  const Value keys = data({1, 2, 19, 7});
  const Graph graph = finish({b.add(op::Attention{0.3}, {data({1, 2, 2, 7}), keys, keys}),
                              matmul(data({12, 35}), input({35, 6})),
                              conv(data({1, 37, 5, 5}), input({1, 21, 37, 1, 1}), 2, 1)});
  EXPECT_TRUE(cpu_agrees(graph));
  EXPECT_TRUE(matches_interpreter(
      [](const Host& on) { return cpu::make_compiler_for(on, {"x86-64", "", 16, 16}); }, graph));
}
#endif

TEST(CpuThin, IntegerProductsShareTheirRightOperand) {
  for (const int64_t rows : {2, 7, 25}) {
    Builder b;
    const Value left = add_input(b, {DType::I64, {rows, 19, 1}});
    EXPECT_TRUE(
        cpu_agrees({reduce(ScalarOp::Add, left * add_input(b, {DType::I64, {19, 45}}), {1})}));
  }
}

TEST(CpuThin, BatchesOfTinyMatrices) {
  Builder b;
  EXPECT_TRUE(cpu_agrees({matmul(floats(b, {101, 3, 3}), floats(b, {101, 3, 3})),
                          matmul(floats(b, {2, 50, 4}), floats(b, {2, 4, 2}))}));
}

TEST(CpuThin, AFewRowsGoThroughAMatrixTogether) {
  for (DType dtype : {DType::F64, DType::F16}) {
    Builder b;
    EXPECT_TRUE(
        cpu_agrees({matmul(add_input(b, {dtype, {5, 600}}), add_input(b, {dtype, {600, 301}}))}));
  }
}

TEST(CpuThin, RowsNarrowerThanAPanelAreReadInPlace) {
  for (const int64_t columns : {2, 11, 45}) {
    Builder b;
    EXPECT_TRUE(cpu_agrees_in(1, {matmul(floats(b, {2, 9, 530}), floats(b, {2, 530, columns}))}));
  }
}

TEST(CpuThin, AFewQueriesReadKeysAndValuesInPlace) {
  for (const Shape& size :
       {Shape{1, 601, 80}, Shape{3, 5, 64}, Shape{6, 33, 17}, Shape{2, 1, 16}}) {
    for (const auto& [causal, dtype] :
         {std::pair(false, DType::F32), {true, DType::F32}, {false, DType::F64}}) {
      Builder b;
      const auto input = [&b, type = dtype](const Shape& shape) {
        return add_input(b, {type, shape});
      };
      const auto heads = [&](int64_t count, int64_t length) {
        return transpose(input({2, length, count, size[2]}), 1, 2);
      };
      const std::vector operands{heads(3, size[0]), heads(1, size[1]), heads(3, size[1]),
                                 input({2, 1, 1, size[1]})};
      EXPECT_TRUE(cpu_agrees_in(1, {b.add(op::Attention{0.3, causal}, operands)})) << Listed{size};
    }
  }
}

TEST(CpuBfloat16, MatMulsOfAnyDepth) {
  for (const Shape& size :
       {Shape{1, 64, 128}, Shape{2, 1, 9}, Shape{5, 2, 33}, Shape{13, 3, 16}, Shape{7, 1701, 33},
        Shape{9, 1702, 35}, Shape{1, 166, 70}, Shape{61, 130, 200}, Shape{55, 700, 45},
        Shape{1, 131, 290}, Shape{14, 65, 50}, Shape{55, 515, 77}, Shape{3, 769, 5}}) {
    for (const Binding binding : {Binding::Frozen, Binding::Activation}) {
      Builder b;
      const auto input = [&](const Shape& shape) {
        return add_input(b, {DType::BF16, shape}, binding);
      };
      const Value x = cast(floats(b, {2, size[0], size[1]}), DType::BF16);
      EXPECT_TRUE(cpu_agrees({matmul(x, input({2, size[1], size[2]})) + 1,
                              matmul(x, transpose(input({size[2], size[1]}), 0, 1))}))
          << Listed{size};
    }
  }
}

TEST(CpuBfloat16, LargeProductsAreLeftToPyTorchWhereItHasMatrixUnits) {
  const auto refusal = [](bool tiles, DType dtype, const Shape& size) -> std::string {
    cpu::Target target = cpu::host_target();
    target.bf16_tiles = tiles;
    Builder b;
    const Value x = add_input(b, {dtype, {size[0], size[1]}});
    try {
      cpu::make_compiler_for(host(), target)
          ->compile(finish({matmul(x, add_input(b, {dtype, {size[1], size[2]}}))}));
    } catch (const Unsupported& error) {
      return error.what();
    }
    return "";
  };
  EXPECT_NE(refusal(true, DType::BF16, {128, 768, 768}).find("AMX"), std::string::npos);
  EXPECT_EQ(refusal(false, DType::BF16, {128, 768, 768}), "");
  EXPECT_EQ(refusal(true, DType::F32, {128, 768, 768}), "");
  // Few rows, little work, and few terms for each result.
  for (const Shape& size : {Shape{4, 4096, 4096}, Shape{64, 256, 256}, Shape{4096, 64, 512}})
    EXPECT_EQ(refusal(true, DType::BF16, size), "") << Listed{size};
}

TEST(CpuBfloat16, ConvolutionsOfAnyChannels) {
  const std::vector<Convolution> cases{
      {{2, 3, 23, 29}, {1, 20, 3, 7, 7}, 2, 3}, {{1, 40, 9, 11}, {1, 35, 40, 3, 3}, 1, 1},
      {{1, 33, 9, 11}, {1, 35, 33, 3, 3}},      {{2, 24, 9, 9}, {1, 17, 24, 1, 1}, 2},
      {{1, 12, 8, 9}, {2, 5, 6, 3, 2}, 1, 2},   {{1, 15, 8, 9}, {3, 7, 5, 3, 3}, 1, 1},
      {{1, 32, 8, 9}, {8, 4, 4, 3, 3}, 1, 1},   {{3, 1, 50}, {1, 19, 1, 5}, 3},
      {{1, 2, 5, 6}, {1, 9, 2, 1, 1}},          {{1, 9, 5, 6, 7}, {1, 8, 9, 3, 3, 3}, 1, 1}};
  for (const Convolution& test : cases) {
    Builder b;
    const Value x = add_input(b, {DType::BF16, test.input});
    const Value filters = add_input(b, {DType::BF16, test.filters}, Binding::Frozen);
    EXPECT_TRUE(cpu_agrees({conv(x, filters, test.stride, test.padding)})) << Listed{test.filters};
  }
}

TEST(CpuThin, TheBestFewOfShortLinesKeepTheirOrderInTies) {
  for (const Shape& size : {Shape{1, 1}, Shape{3, 3}, Shape{8, 2}, Shape{40, 3}}) {
    for (DType dtype : {DType::I64, DType::F32, DType::Bool}) {
      Builder b;
      const Value x = add_input(b, {dtype, {50, size[0]}});
      EXPECT_TRUE(cpu_agrees(
          {b.add(op::ArgSort{1, size[1], false}, {x}), b.add(op::ArgSort{1, size[1], true}, {x})}));
    }
  }
}

TEST(CpuThin, GroupsOfChannelsThatLieLastAreSummedInParts) {
  Builder b;
  const Value x = permute(floats(b, {2, 65, 67, 5, 8}), {0, 3, 4, 1, 2});
  EXPECT_TRUE(cpu_agrees({normalize(x, {2, 3, 4}, 1e-5)}));
}

TEST(CpuThin, NarrowElementsArePadded) {
  for (DType dtype : {DType::Bool, DType::U8, DType::BF16}) {
    Builder b;
    EXPECT_TRUE(cpu_agrees({pad(add_input(b, {dtype, {5, 171}}), {1, 3}, {2, 2}, 1.0)})) << dtype;
  }
}

}  // namespace
}  // namespace glow::testing
