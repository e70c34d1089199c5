// Products of codes, against the same products in F64.
#include <random>

#include "backends/interpreter/backend.h"
#include "tests/cpp/cpu_harness.h"
#include "torch_glow/ir/quantized.h"
#include "torch_glow/passes/integer_panels.h"

namespace glow::testing {
namespace {

struct Case {
  Op op;
  Shape x, weights;
};

op::Conv window(size_t spatial, int64_t stride, int64_t padding, int64_t dilation = 1) {
  return {Shape(spatial, stride), Shape(spatial, dilation), Shape(spatial, padding),
          Shape(spatial, padding)};
}

const std::vector<Case> kCases{
    {op::MatMul{}, {1, 64}, {64, 100}},
    {op::MatMul{}, {3, 1}, {1, 5}},
    {op::MatMul{}, {9, 33}, {33, 1}},
    {op::MatMul{}, {50, 77}, {77, 41}},
    {op::MatMul{}, {8, 3200}, {3200, 20}},
    {op::MatMul{}, {3, 7, 48}, {3, 48, 18}},
    {window(2, 2, 3), {2, 3, 20, 19}, {1, 20, 3, 7, 7}},
    {window(2, 1, 1), {1, 32, 9, 9}, {1, 40, 32, 3, 3}},
    {window(2, 1, 0), {1, 16, 6, 6}, {1, 16, 16, 3, 3}},
    {window(2, 1, 2, 2), {1, 24, 7, 7}, {1, 17, 24, 3, 3}},
    {window(2, 2, 0), {1, 24, 8, 8}, {1, 32, 24, 1, 1}},
    {window(2, 1, 1), {1, 40, 6, 5}, {2, 9, 20, 3, 3}},
    {window(2, 1, 1), {1, 12, 6, 6}, {12, 1, 1, 3, 3}},
    {window(2, 1, 1), {1, 400, 3, 3}, {1, 16, 400, 3, 3}},
    {window(1, 1, 2), {2, 1, 30}, {1, 12, 1, 5}},
    {window(3, 1, 1), {1, 5, 4, 4, 4}, {1, 10, 5, 3, 3, 3}},
};

// The weights' spread decides which bounds are met. The first half of the codes is under 128.
void expect_exact(MakeCompiler backend, const Case& shapes, DType x_type, DType weight_type,
                  bool centred_weights, int spread) {
  Builder b;
  Shape per_column(shapes.weights.size(), 1);
  const size_t column = std::holds_alternative<op::Conv>(shapes.op) ? 1 : per_column.size() - 1;
  per_column[column] = shapes.weights[column];
  const Value one = b.fill(1.0, DType::F32);
  const Quantized x{add_input(b, {x_type, shapes.x}), one,
                    add_input(b, {DType::I32, {}}, Binding::Frozen)};
  const Quantized w{add_input(b, {weight_type, shapes.weights}, Binding::Frozen), one,
                    centred_weights ? b.fill(int64_t{0}, DType::I32)
                                    : add_input(b, {DType::I32, per_column}, Binding::Frozen)};
  const Value exact =
      b.add(shapes.op, {cast(dequantize(x), DType::F64), cast(dequantize(w), DType::F64)});
  const Graph graph = finish({integer_sums(shapes.op, x, w)});

  Arrays inputs = random_inputs(graph);
  std::mt19937 engine(spread);
  inputs[1].set(0, int64_t{100});
  for (int64_t i = 0; i < inputs[0].size(); ++i)
    inputs[0].set(i, static_cast<int64_t>((engine() % 2 == 0 ? 255 : engine() % 256) >>
                                          (2 * i < inputs[0].size() ? 1 : 0)));
  for (int64_t i = 0; i < inputs[2].size(); ++i)
    inputs[2].set(i, static_cast<int64_t>(engine() % (2 * spread)) - spread);

  Graph reference = graph;
  reference.nodes.resize(exact.id + 1);
  reference.outputs[0].node = exact.id;
  Numbers expected = numbers(run(interpreter::make_compiler, reference, inputs).value()[0]);
  for (double& sum : expected) sum = static_cast<float>(sum);
  for (int threads : {1, 3}) {
    EXPECT_TRUE(numbers(run(backend, graph, inputs, threads).value()[0]) == expected)
        << Listed{shapes.x} << " by " << Listed{shapes.weights} << " within " << spread;
  }
}

TEST(CpuIntegers, SumsAreExactWhateverTheWeightsBound) {
  for (const Case& shapes : kCases) {
    for (int spread : {16, 26, 66, 128})
      expect_exact(make_narrowed, shapes, DType::U8, DType::I8, true, spread);
  }
}

TEST(CpuIntegers, EitherOperandMayHaveEitherSignAndAZeroPoint) {
  for (const Case& shapes : kCases) {
    for (const MakeCompiler backend : {cpu::make_compiler, interpreter::make_compiler}) {
      expect_exact(backend, shapes, DType::I8, DType::I8, false, 128);
      expect_exact(backend, shapes, DType::U8, DType::U8, false, 128);
    }
  }
}

TEST(CpuIntegers, SumsBeyondI32AreStillRight) {
  Builder b;
  const Value one = b.fill(1.0, DType::F32), zero = b.fill(int64_t{0}, DType::I32);
  const Quantized x{add_input(b, {DType::U8, {1, 70000}}), one, zero};
  const Quantized w{add_input(b, {DType::I8, {70000, 2}}, Binding::Frozen), one, zero};
  const Graph graph = finish({integer_sums(op::MatMul{}, x, w)});
  const Arrays inputs{array_of({DType::U8, {1, 70000}}, Numbers(70000, 255)),
                      array_of({DType::I8, {70000, 2}}, Numbers(140000, -128))};
  EXPECT_EQ(numbers(run(cpu::make_compiler, graph, inputs).value()[0]),
            Numbers(2, -70000.0 * 255 * 128));
}

#ifdef __x86_64__
TEST(CpuIntegers, OtherInstructionSetsGiveTheSameSums) {
  const MakeCompiler ssse3 = [](const Host& on) {
    return cpu::make_compiler_for(on, {.cpu = "core2", .integer_dot = cpu::IntegerDot::Pairs});
  };
  const MakeCompiler wide = [](const Host& on) {
    return cpu::make_compiler_for(on, {"x86-64", "", 64, 32});
  };
  // As far as the host has them.
  const MakeCompiler avx_vnni = [](const Host& on) {
    return cpu::make_compiler_for(on, cpu::host_target_without({"avx512", "avx10"}));
  };
  const MakeCompiler without_vnni = [](const Host& on) {
    return cpu::make_compiler_for(on, cpu::host_target_without({"avx512vnni", "avx10", "avxvnni"}));
  };
  for (const MakeCompiler backend : {ssse3, wide, avx_vnni, without_vnni}) {
    for (size_t i : {0, 3, 6}) {
      for (int spread : {26, 128})
        expect_exact(backend, kCases[i], DType::U8, DType::I8, true, spread);
    }
  }
}
#endif

TEST(CpuIntegers, ARunIsBoundedExactlyWhereSixteenBitsHold) {
  const auto bound = [](Numbers column) {
    column.resize(kRunDepth);
    Builder b;
    const TensorType type{DType::I8, {kRunDepth / kWordDepth, 1, kWordDepth}};
    return interpret(run_bounds(add_input(b, type), 1), {array_of(type, column)}).at(0);
  };
  constexpr int kBoth = kSetOverflows | kPairOverflows;
  EXPECT_EQ(bound({64, 32, -128, 0, 32, -128, 127, 1}), 0);
  EXPECT_EQ(bound({64, 32, 0, 0, 33}), kSetOverflows);
  EXPECT_EQ(bound({0, 0, -128, 0, 0, 0, 0, -1}), kSetOverflows);
  EXPECT_EQ(bound({0, 0, -128, -1}), kBoth);
  EXPECT_EQ(bound({127, 127, 0, 0, 4}), kBoth);
  EXPECT_EQ(bound({127, 127, 0, 0, 5}), kBoth | kSetOfSmallCodesOverflows);
}

}  // namespace
}  // namespace glow::testing
