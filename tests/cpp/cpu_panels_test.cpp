// Products that go through their weights a panel at a time: packed as they go, or paired.
#include <algorithm>
#include <cmath>

#include "backends/interpreter/backend.h"
#include "tests/cpp/cpu_harness.h"

namespace glow::testing {
namespace {

template <bool kPairs>
std::unique_ptr<Compiler> make_pairing(const Host& on) {
  cpu::Target target = cpu::host_target();
  target.spare_adders = kPairs;
  return cpu::make_compiler_for(on, target);
}

TEST(CpuPanels, LiveWeightsAreReadInPlaceInEitherOrder) {
  for (const Shape& size :
       {Shape{2, 33, 5}, Shape{7, 259, 33}, Shape{16, 384, 64}, Shape{2, 771, 150},
        Shape{31, 65, 7}, Shape{49, 515, 100}, Shape{301, 200, 131}}) {
    const int64_t rows = size[0], depth = size[1], columns = size[2];
    Builder b;
    const Value x = floats(b, {2, rows, depth});
    const Value linear = matmul(x, transpose(floats(b, {columns, depth}, Binding::Live), 0, 1));
    const Value batched = matmul(x, floats(b, {2, depth, columns + 32}));
    EXPECT_TRUE(cpu_agrees_in(2, {gelu(linear), batched + 1})) << Listed{size};
  }
}

TEST(CpuPanels, ActivationsAreReadInPlaceInEveryTransposition) {
  for (const Shape& size :
       {Shape{5, 33, 32}, Shape{11, 300, 1100}, Shape{64, 32, 64}, Shape{25, 530, 70},
        Shape{400, 40, 290}, Shape{43, 260, 129}, Shape{310, 199, 130}}) {
    const int64_t rows = size[0], depth = size[1], columns = size[2];
    Builder b;
    // With gaps between the rows and between the matrices, as heads have.
    const auto matrices = [&](int64_t height, int64_t width, bool transposed) {
      if (transposed) std::swap(height, width);
      const Value heads = transpose(slice(floats(b, {height, 3, width}), 1, 1, 2), 0, 1);
      return transposed ? transpose(heads, 1, 2) : heads;
    };
    std::vector<Value> products;
    for (bool left : {false, true}) {
      for (bool right : {false, true}) {
        const Value x = matrices(rows, depth, left);
        products.push_back(matmul(x, matrices(depth, columns, right)) + 1);
      }
    }
    EXPECT_TRUE(cpu_agrees_in(4, products)) << Listed{size};
  }
}

TEST(CpuPanels, ATransposedOperandMayMeetOneThatIsPackedOrRepeated) {
  Builder b;
  const Value x = transpose(floats(b, {2, 300, 26}), 1, 2);
  const Value narrow = matmul(x, floats(b, {2, 300, 7}));
  const Value single = matmul(x, slice(floats(b, {2, 310, 32}), 1, 5, 300));
  const Value plain = matmul(floats(b, {2, 26, 300}), slice(floats(b, {2, 310, 32}), 1, 5, 300));
  EXPECT_TRUE(cpu_agrees({narrow, single, plain, gelu(matmul(x, floats(b, {300, 90})))}));
}

TEST(CpuPanels, WeightGradientsAreRightWhetherOrNotTheyCanBePaired) {
  Builder b;
  const Value dy = transpose(floats(b, {300, 70}), 0, 1), x = floats(b, {300, 140});
  const Value late = gt(reshape(b.iota(300), {300, 1}), 200);
  const Graph graph =
      finish({matmul(dy, x), matmul(dy, maximum(x, 0)), matmul(dy, where(late, maximum(x, 0), x))});
  EXPECT_TRUE(matches_interpreter(make_pairing<true>, graph));
}

TEST(CpuPanels, ATensorTimesItsTranspositionIsSymmetric) {
  constexpr int64_t kSide = 200;
  Builder b;
  const Value x = floats(b, {kSide, kSide});
  const Graph graph = finish({matmul(x, transpose(x, 0, 1)), matmul(transpose(x, 0, 1), x)});
  const Arrays results = run(make_pairing<true>, graph, random_inputs(graph)).value();
  for (const Array& result : results) {
    const Numbers gram = numbers(result);
    for (int64_t i = 0; i < kSide * kSide; ++i)
      ASSERT_EQ(gram[i], gram[i % kSide * kSide + i / kSide]) << i;
  }
}

#if defined(__x86_64__)

constexpr int64_t kRows = 45, kDepth = 403, kColumns = 132;

class CpuPairs : public ::testing::Test {
 protected:
  CpuPairs() {
    Builder builder;
    const Value x = floats(builder, {kRows, kDepth});
    graph = finish({matmul(x, weights(builder, {kDepth, kColumns}))});
    const Arrays random = random_inputs(graph);
    a = numbers(random[0]);
    b = numbers(random[1]);
  }

  Numbers product(MakeCompiler backend) const {
    const Arrays inputs{array_of({DType::F32, {kRows, kDepth}}, a),
                        array_of({DType::F32, {kDepth, kColumns}}, b)};
    return numbers(run(backend, graph, inputs, 3).value()[0]);
  }

  // The worst error, in units of the last place of a float as large as the root sum of squares of
  // that result's terms. Plain products stay below about 20.
  double worst_error() const {
    const Numbers actual = product(make_pairing<true>);
    double worst = 0;
    for (int64_t i = 0; i < kRows * kColumns; ++i) {
      double sum = 0, squares = 0;
      for (int64_t k = 0; k < kDepth; ++k) {
        const double term = static_cast<double>(static_cast<float>(a[i / kColumns * kDepth + k])) *
                            static_cast<float>(b[k * kColumns + i % kColumns]);
        sum += term;
        squares += term * term;
      }
      if (actual[i] == sum || (std::isnan(sum) && std::isnan(actual[i]))) continue;
      const double error = std::abs(actual[i] - sum) / std::sqrt(squares) * 0x1p23;
      worst = std::isnan(error) ? INFINITY : std::max(worst, error);
    }
    return worst;
  }

  void scale_rows(auto factor) {
    for (int64_t i = 0; i < std::ssize(a); ++i) a[i] *= factor(i / kDepth, i % kDepth);
  }
  void scale_weights(auto factor) {
    for (int64_t i = 0; i < std::ssize(b); ++i) b[i] *= factor(i / kColumns, i % kColumns);
  }

  Graph graph;
  Numbers a, b;
};

constexpr double kMostError = 40;

TEST_F(CpuPairs, AreUsedAndAsAccurateAsPlainProducts) {
  EXPECT_NE(product(make_pairing<true>), product(make_pairing<false>));
  EXPECT_LT(worst_error(), kMostError);
  for (double& x : a) x = std::abs(x);
  EXPECT_LT(worst_error(), kMostError);
}

TEST_F(CpuPairs, RowsOfAnyMagnitudeKeepTheirDigits) {
  scale_rows([](int64_t row, int64_t) { return row == 17 ? 0 : std::pow(10, 1.4 * (row - 22)); });
  EXPECT_LT(worst_error(), kMostError);
}

TEST_F(CpuPairs, ColumnsOfAnyMagnitudeKeepTheirDigits) {
  scale_weights([](int64_t, int64_t column) {
    return column == 20 ? 1e-5 : column == 40 ? 1e5 : column == 70 ? 0 : 1;
  });
  EXPECT_LT(worst_error(), kMostError);
}

TEST_F(CpuPairs, AHugeFeatureWithTinyWeightsDrownsNothing) {
  scale_rows([](int64_t, int64_t k) { return k == 8 ? 1e6 : 1; });
  scale_weights([](int64_t k, int64_t) { return k == 8 ? 1e-6 : 1; });
  EXPECT_LT(worst_error(), kMostError);
}

TEST_F(CpuPairs, NaNsAndInfinitiesGoWhereTheyBelong) {
  a[5 * kDepth + 1] = INFINITY;
  a[22 * kDepth + 400] = NAN;
  b[300 * kColumns + 50] = -INFINITY;
  EXPECT_LT(worst_error(), kMostError);
}

TEST_F(CpuPairs, RowsOfZerosGiveZerosButForWeightsThatAreNotFinite) {
  b[300 * kColumns + 50] = INFINITY;
  // Some rows are zeros in one block of the depth alone.
  scale_rows([](int64_t row, int64_t k) { return row % 3 == 0 || row % 3 == 1 + k / 208 ? 0 : 1; });
  EXPECT_LT(worst_error(), kMostError);
  std::fill(a.begin() + kDepth * 2, a.end(), -0.0);
  EXPECT_LT(worst_error(), kMostError);
  std::ranges::fill(a, 0);
  EXPECT_EQ(worst_error(), 0);
}

TEST_F(CpuPairs, SmallProbabilitiesKeepTheirDigits) {
  const Numbers rows = a, columns = b;
  for (double row_range : {1, 8, 30}) {
    for (double column_range : {1, 8, 30}) {
      std::ranges::transform(rows, a.begin(),
                             [&](double x) { return std::exp(row_range * (x * x * x - 1) / 2); });
      std::ranges::transform(columns, b.begin(), [&](double x) {
        return std::exp(column_range * (x * x * x - 1) / 2);
      });
      const Numbers paired = product(make_pairing<true>), plain = product(make_pairing<false>);
      for (size_t i = 0; i < plain.size(); ++i)
        ASSERT_NEAR(paired[i] / plain[i], 1, 1e-5) << row_range << ' ' << column_range;
    }
  }
}

TEST_F(CpuPairs, ANearIdentityKeepsSmallInputs) {
  for (double& x : a) x = std::pow(std::abs(x), 20);
  scale_weights([](int64_t k, int64_t column) { return k % kColumns == column ? 1 : 1e-12; });
  EXPECT_LT(worst_error(), kMostError);
}

TEST_F(CpuPairs, ARowDoesNotDependOnTheOthers) {
  const Numbers before = product(make_pairing<true>);
  a[5 * kDepth] = NAN;
  std::fill_n(a.begin() + 10 * kDepth, kDepth, 1);
  const Numbers after = product(make_pairing<true>);
  for (int64_t i = 0; i < kRows * kColumns; ++i) {
    if (i / kColumns == 5 || i / kColumns == 10) continue;
    ASSERT_EQ(before[i], after[i]) << i;
  }
}

TEST_F(CpuPairs, ManyLargeFeaturesWithSmallWeightsDrownNothing) {
  scale_rows([](int64_t, int64_t k) { return k % 8 == 0 ? 100 : 1; });
  for (int64_t i = 0; i < std::ssize(b); ++i) {
    if (i / kColumns % 8 == 0) b[i] = std::copysign(0.005, b[i]) + 0.001 * b[i];
  }
  EXPECT_LT(worst_error(), kMostError);
}

TEST_F(CpuPairs, WholeNumbersAndSelectionsAreExact) {
  const Numbers random = a;
  for (double& x : a) x = std::round(300 * x);
  for (double& x : b) x = 2 * std::round(20 * x) + 1;
  EXPECT_EQ(worst_error(), 0);

  for (size_t i = 0; i < a.size(); ++i) a[i] = std::round(1e5 * random[i]);
  for (double& x : b) x = std::copysign(1, x);
  EXPECT_EQ(worst_error(), 0);

  a = random;
  for (int64_t i = 0; i < std::ssize(b); ++i) b[i] = i / kColumns == i % kColumns ? 1 : 0;
  EXPECT_EQ(worst_error(), 0);
}

TEST(CpuPanels, PointwiseConvolutionsOfALastStage) {
  for (const int64_t side : {7, 14}) {
    for (const Binding binding : {Binding::Frozen, Binding::Live}) {
      Builder b;
      const Value x = floats(b, {1, 200, side, side});
      EXPECT_TRUE(cpu_agrees({conv(x, floats(b, {1, 140, 200, 1, 1}, binding), 1, 0)})) << side;
    }
  }
}

TEST(CpuPanels, PairedConvolutions) {
  for (const Shape& filters : {Shape{1, 130, 24, 3, 3}, Shape{2, 128, 200, 1, 1}}) {
    Builder b;
    const Value x = floats(b, {2, filters[0] * filters[2], 13, 15});
    const Value y = b.add(op::Conv{{2, 2}, {1, 1}, {1, 1}, {1, 1}}, {x, weights(b, filters)});
    EXPECT_TRUE(matches_interpreter(make_pairing<true>, finish({silu(y)}))) << Listed{filters};
  }
}

#endif

}  // namespace
}  // namespace glow::testing
