// The Interpreter is the oracle of other tests, so the answers here are worked out independently.
#include <cmath>

#include "backends/interpreter/backend.h"
#include "tests/cpp/harness.h"
#include "torch_glow/ir/composites.h"

namespace glow::testing {
namespace {

using enum DType;
using enum ScalarOp;

constexpr double kInf = INFINITY, kNaN = NAN, kI32Least = -0x1p31, kI64Least = -0x1p63;

class Interpreter : public ::testing::Test {
 protected:
  Value table(TensorType type, const Numbers& values) {
    inputs.push_back(array_of(type, values));
    return add_input(b, std::move(type));
  }
  Value list(DType dtype, const Numbers& values) {
    return table({dtype, {std::ssize(values)}}, values);
  }
  // 0, 1, 2, ... in row-major order.
  Value counting(const Shape& shape, DType dtype = F32) {
    return reshape(cast(b.iota(numel(shape)), dtype), shape);
  }
  Numbers of(Value x) { return interpret(x, inputs); }
  ::testing::AssertionResult near(Value x, const Numbers& expected) {
    const TensorType type{F64, x.shape()};
    return close(array_of(type, of(x)), array_of(type, expected), 1e-6);
  }

  Builder b;
  Arrays inputs;
};

TEST_F(Interpreter, CastsFloatsToIntegersAsX86Does) {
  const Value x = list(F64, {-1.9, 300.5, 0x1p32 + 5, kNaN, 1e30});
  EXPECT_EQ(of(cast(x, I64)), (Numbers{-1, 300, 0x1p32 + 5, kI64Least, kI64Least}));
  EXPECT_EQ(of(cast(x, I32)), (Numbers{-1, 300, kI32Least, kI32Least, kI32Least}));
  EXPECT_EQ(of(cast(x, I8)), (Numbers{-1, 44, 0, 0, 0}));
  EXPECT_EQ(of(cast(x, U8)), (Numbers{255, 44, 5, 0, 0}));
  EXPECT_EQ(of(cast(list(F32, {0.5, -0.0, kNaN}), Bool)), (Numbers{1, 0, 1}));
}

TEST_F(Interpreter, RoundsToHalfTypesWithTiesToEven) {
  const Value x = list(F32, {2049, 2051, 65519, -65520, 0x1p-25, 0x3p-25, 0x1.fffp-15});
  EXPECT_EQ(of(cast(x, F16)), (Numbers{2048, 2052, 65504, -kInf, 0, 0x1p-23, 0x1p-14}));
  EXPECT_EQ(of(cast(list(F32, {257, 259, 3.4e38}), BF16)), (Numbers{256, 260, kInf}));
  EXPECT_EQ(of(cast(list(F64, {2049 + 1e-9}), F16)), Numbers{2048});
  EXPECT_TRUE(near(cast(cast(list(F32, {kNaN}), F16), BF16), {kNaN}));
}

TEST_F(Interpreter, RoundsAnIntegerToF32Once) {
  const Value x = b.fill((int64_t{1} << 60) + (int64_t{1} << 36) + 1, I64);
  EXPECT_EQ(of(cast(x, F32)), Numbers{0x1p60 + 0x1p37});
}

TEST_F(Interpreter, BitcastsKeepSignallingNaNs) {
  const Value bits = list(I32, {0x3f800000, 0x7f800001});
  const Value floats = b.add(op::Map{Bitcast, F32}, {bits});
  EXPECT_TRUE(near(floats, {1, kNaN}));
  EXPECT_EQ(of(b.add(op::Map{Bitcast, I32}, {slice(floats, 0, 1, 1)})), Numbers{0x7f800001});
}

TEST_F(Interpreter, IntegersWrapAndNeverTrap) {
  EXPECT_EQ(of(list(U8, {100}) * 3), Numbers{44});
  EXPECT_EQ(of(apply(Abs, list(I8, {-128, -3}))), (Numbers{-128, 3}));
  const Value x = list(I64, {7, -7, kI64Least}), y = list(I64, {-4, 4, -1});
  EXPECT_EQ(of(x / y), (Numbers{-1, -1, kI64Least}));
  EXPECT_EQ(of(apply(Rem, {x, y})), (Numbers{3, -3, 0}));
  EXPECT_EQ(of(x / 0 * 0), (Numbers{0, 0, 0}));
  EXPECT_EQ(of(~list(Bool, {0, 1})), (Numbers{1, 0}));
  EXPECT_EQ(of(~list(U8, {0, 1})), (Numbers{255, 254}));
}

TEST_F(Interpreter, LongShiftsEmptyTheValue) {
  const Value x = list(I8, {-5}), counts = list(I8, {1, 8, -1, 100});
  EXPECT_EQ(of(apply(Shl, {x, counts})), (Numbers{-10, 0, 0, 0}));
  EXPECT_EQ(of(apply(Shr, {x, counts})), (Numbers{-3, -1, -1, -1}));
  EXPECT_EQ(of(apply(Shr, {list(U8, {251}), cast(counts, U8)})), (Numbers{125, 0, 0, 0}));
}

TEST_F(Interpreter, FloatsFollowIeee) {
  const Value x = list(F32, {kNaN, kInf, -1});
  EXPECT_TRUE(near(maximum(x, 0), {kNaN, kInf, 0}));
  EXPECT_TRUE(near(minimum(0, x), {kNaN, 0, -1}));
  EXPECT_TRUE(near(x * 0, {kNaN, kNaN, 0}));
  EXPECT_EQ(of(where(ne(x, x), 5, x)), (Numbers{5, kInf, -1}));
  EXPECT_EQ(of(apply(Round, list(F32, {0.5, 1.5, 2.5, -2.5}))), (Numbers{0, 2, 2, -2}));
  EXPECT_EQ(of(list(F32, {0x1p24}) + 1 - 0x1p24), Numbers{0});
  EXPECT_TRUE(near(apply(NormalCdf, list(F64, {0, 1})), {0.5, 0.8413447461}));
}

TEST_F(Interpreter, MovesElements) {
  const Value x = counting({2, 3});
  EXPECT_EQ(of(transpose(x, 0, 1)), (Numbers{0, 3, 1, 4, 2, 5}));
  EXPECT_EQ(of(windows(x, 1, 2, 1, 2)), (Numbers{0, 1, 1, 2, 3, 4, 4, 5}));
  EXPECT_EQ(of(pad(x, {1, 0}, {0, 1}, 9.0)), (Numbers{9, 9, 9, 9, 0, 1, 2, 9, 3, 4, 5, 9}));
  EXPECT_EQ(of(concat({slice(x, 1, 2, 1), slice(x, 1, 0, 0), x}, 1)),
            (Numbers{2, 0, 1, 2, 5, 3, 4, 5}));
  EXPECT_EQ(of(b.add(op::Layout{{1, 0}}, {x})), of(x));
  EXPECT_EQ(of(b.constant<int16_t>({I16, {2}}, {-3, 4})), (Numbers{-3, 4}));
}

TEST_F(Interpreter, GathersWithClampedIndices) {
  const Value indices = table({I64, {2, 2}}, {2, -1, 7, 1});
  EXPECT_EQ(of(b.add(op::Gather{{0, op::kIndexed}}, {counting({2, 3}), indices})),
            (Numbers{2, 0, 5, 4}));
}

TEST_F(Interpreter, ScattersInOrder) {
  const std::vector<Value> operands{counting({3}), list(F32, {10, 20, 30}), list(I64, {2, 0, 2})};
  EXPECT_EQ(of(b.add(op::Scatter{{op::kIndexed}}, operands)), (Numbers{20, 1, 30}));
  EXPECT_EQ(of(b.add(op::Scatter{{op::kIndexed}, Add}, operands)), (Numbers{20, 1, 42}));
}

TEST_F(Interpreter, Folds) {
  EXPECT_EQ(of(reduce(Add, counting({2, 3, 2}), {0, 2})), (Numbers{14, 22, 30}));
  EXPECT_EQ(of(reduce(Max, counting({2, 0}), {1})), (Numbers{-kInf, -kInf}));
  EXPECT_EQ(of(reduce(Min, counting({0}, I8), {0})), Numbers{127});
  EXPECT_EQ(of(reduce(Add, b.fill(0.1, F64, {100'000}), {0})), Numbers{10'000});
  EXPECT_EQ(of(reduce(Add, list(F32, {1, kInf, 1}), {0})), Numbers{kInf});
  EXPECT_EQ(of(b.add(op::Scan{Add, 0}, {counting({3, 2}, I32)})), (Numbers{0, 1, 2, 4, 6, 9}));
  EXPECT_EQ(of(b.add(op::Scan{Add, 0}, {list(F32, {0x1p24, 1, 1})})).back(), 0x1p24 + 2);
}

TEST_F(Interpreter, SortsStablyWithNaNGreatest) {
  const Value x = list(F32, {3, kNaN, 1, 3, kInf});
  EXPECT_EQ(of(b.add(op::ArgSort{0, 5, false}, {x})), (Numbers{2, 0, 3, 4, 1}));
  EXPECT_EQ(of(b.add(op::ArgSort{0, 4, true}, {x})), (Numbers{1, 4, 0, 3}));
  const Value y = table({I32, {2, 3, 2}}, {5, 0, 1, 9, 3, 4, 0, 2, 8, 1, 9, 3});
  EXPECT_EQ(of(b.add(op::ArgSort{1, 1, true}, {y})), (Numbers{0, 1, 2, 2}));
}

TEST_F(Interpreter, MultipliesBatchesThatBroadcast) {
  EXPECT_EQ(of(matmul(counting({2, 1, 1, 2}, F16), counting({1, 2, 2, 2}))),
            (Numbers{2, 3, 6, 7, 6, 11, 26, 31}));
  EXPECT_EQ(of(matmul(counting({1, 0}), counting({0, 2}))), (Numbers{0, 0}));
}

TEST_F(Interpreter, Convolves) {
  const Value taps = table({F32, {2, 1, 1, 2}}, {1, 10, 100, 1000});
  EXPECT_EQ(of(b.add(op::Conv{{2}, {2}, {1}, {0}}, {counting({1, 2, 4}), taps})),
            (Numbers{10, 31, 5000, 7500}));
  const Value ones = b.fill(1.0, F32, {1, 1, 2, 2, 2});
  EXPECT_EQ(of(b.add(op::Conv{{1, 1}, {1, 1}, {0, 0}, {0, 1}}, {counting({2, 2, 2, 2}), ones})),
            (Numbers{28, 16, 92, 48}));
}

TEST_F(Interpreter, AttentionIsASoftmaxBetweenTwoProducts) {
  const auto wave = [&](const Shape& shape) { return apply(Sin, counting(shape)); };
  const Value q = wave({2, 3, 4}), k = wave({1, 5, 4}), v = wave({2, 5, 2}), m = wave({2, 1, 5});
  const Value spelt = matmul(softmax(matmul(q, transpose(k, 1, 2)) * 0.5 + m, 2), v);
  EXPECT_TRUE(near(b.add(op::Attention{0.5, false}, {q, k, v, m}), of(spelt)));
}

TEST_F(Interpreter, AttentionHidesLaterAndMaskedKeys) {
  const Value zeros = b.fill(0.0, F32, {3, 1}), values = table({F32, {3, 1}}, {2, 4, 9});
  EXPECT_TRUE(near(b.add(op::Attention{1, true}, {zeros, zeros, values}), {2, 3, 5}));
  const Value mask = b.fill(-kInf, F32, {1, 3});
  EXPECT_EQ(of(b.add(op::Attention{1, false}, {zeros, zeros, values, mask})), (Numbers{0, 0, 0}));
}

TEST_F(Interpreter, RecurrenceCarriesItsState) {
  const auto steps = [&](op::Cell cell, const Numbers& gates, const Numbers& state) {
    const int64_t count = gate_count(cell);
    return b.add(op::Recurrence{cell},
                 {table({F64, {std::ssize(gates) / count, 1, count, 1}}, gates),
                  b.fill(2.0, F64, {count, 1, 1}), b.fill(-1.0, F64, {count, 1}),
                  table({F64, {1, state_count(cell), 1}}, state)});
  };
  const auto s = [](double x) { return 1 / (1 + std::exp(-x)); };
  EXPECT_EQ(of(steps(op::Cell::Relu, {1, 0, -9}, {1})), (Numbers{2, 3, 0}));
  EXPECT_TRUE(near(steps(op::Cell::Tanh, {0.5}, {1}), {std::tanh(1.5)}));
  EXPECT_TRUE(
      near(steps(op::Cell::Gru, {0, 1, -1}, {1}), {(1 - s(2)) * std::tanh(s(1) - 1) + s(2)}));
  const double c = s(2) * 3 + s(1) * std::tanh(0.5);
  EXPECT_TRUE(near(steps(op::Cell::Lstm, {0, 1, -0.5, 2}, {1, 3}), {s(3) * std::tanh(c), c}));
}

TEST_F(Interpreter, ReadsAndWritesStridedMemory) {
  b.output(-b.input(0, {F32, {2, 3}}, {0, 2}), {1, 2});
  const std::vector<float> source{1, 0, 2, 0, 3};
  std::vector<float> target(6);
  const std::vector<const void*> from{source.data()};
  const std::vector<void*> to{target.data()};
  ASSERT_TRUE(interpreter::make_compiler(host())->compile(b.finish())->run(from, to, 1));
  EXPECT_EQ(target, (std::vector<float>{-1, -1, -2, -2, -3, -3}));
}

TEST_F(Interpreter, AFalseCheckFailsTheRun) {
  const Value x = list(I64, {1, 2});
  b.check(lt(x, 3));
  const Graph graph = finish({x});
  EXPECT_TRUE(run(interpreter::make_compiler, graph, inputs));
  EXPECT_FALSE(run(interpreter::make_compiler, graph, {array_of({I64, {2}}, {1, 3})}));
}

TEST_F(Interpreter, SkipsDeadNodes) {
  b.fill(0.0, F32, {int64_t{1} << 50});
  const Graph graph = finish({-list(F32, {1})});
  const auto executable = interpreter::make_compiler(host())->compile(graph);
  EXPECT_EQ(executable->kernels().size(), 1);
  EXPECT_EQ(numbers(run(*executable, graph, inputs).value()[0]), Numbers{-1});
}

}  // namespace
}  // namespace glow::testing
