#include <cmath>
#include <limits>

#include "backends/interpreter/backend.h"
#include "tests/cpp/cpu_harness.h"
#include "torch_glow/ir/movement.h"
#include "torch_glow/runtime/counters.h"

namespace glow::testing {
namespace {

using enum ScalarOp;

TEST(CpuLoops, PointwiseChainsAreOneKernelAtEveryLength) {
  for (int64_t length : {1, 2, 3, 7, 8, 9, 31, 33, 133, 100'003}) {
    Builder b;
    const Value x = floats(b, {3, length});
    EXPECT_TRUE(cpu_agrees_in(1, {gelu(x + floats(b, {length})) * floats(b, {3, 1})})) << length;
  }
}

TEST(CpuLoops, EveryPrimitiveAgreesInEveryDType) {
  for (int type = 0; type <= static_cast<int>(DType::F64); ++type) {
    const auto dtype = static_cast<DType>(type);
    Builder b;
    const Value x = add_input(b, {dtype, {37}}), y = add_input(b, {dtype, {37}});
    const Value condition = add_input(b, {DType::Bool, {37}});
    std::vector<Value> results{where(condition, x, y)};
    for (int to = 0; to <= static_cast<int>(DType::F64); ++to)
      results.push_back(cast(x, static_cast<DType>(to)));
    for (int number = static_cast<int>(Neg); number <= static_cast<int>(MulAdd) && !is_half(dtype);
         ++number) {
      const auto op = static_cast<ScalarOp>(number);
      const Domain domain = info(op).domain;
      if (op == Select || (domain == Domain::Float && !is_float(dtype)) ||
          (domain == Domain::Bits && is_float(dtype)) ||
          (domain == Domain::Integer && !is_integer(dtype)) ||
          (domain == Domain::Number && dtype == DType::Bool)) {
        continue;
      }
      std::vector<Value> operands{x, op == Div || op == Rem ? where(eq(y, 0), 3, y) : y, x};
      operands.resize(info(op).arity);
      results.push_back(map(op, operands));
    }
    EXPECT_TRUE(cpu_agrees(results)) << dtype;
  }
}

// The greatest error over a sweep of all floats' bit patterns, in units of the last place, or
// absolute.
double worst_error(Value (*function)(Value), double (*exact)(double), bool absolute) {
  Numbers inputs{0.0, -0.0, INFINITY, -INFINITY, NAN};
  for (uint64_t bits = 0; bits < uint64_t{1} << 32; bits += 8191)
    inputs.push_back(std::bit_cast<float>(static_cast<uint32_t>(bits)));
  const TensorType type{DType::F32, {std::ssize(inputs)}};
  Builder b;
  const Graph graph = finish({function(add_input(b, type))});
  const Numbers results =
      numbers(run(cpu::make_compiler, graph, {array_of(type, inputs)}).value()[0]);
  double worst = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const double expected = exact(inputs[i]);
    const float rounded = std::abs(static_cast<float>(expected));
    if (results[i] == static_cast<float>(expected) ||
        (std::isnan(expected) && std::isnan(results[i])))
      continue;
    const double error = std::abs(results[i] - expected) /
                         (absolute ? 1 : std::nextafter(rounded, INFINITY) - rounded);
    worst = std::max(worst, std::isnan(error) ? INFINITY : error);
  }
  return worst;
}

TEST(CpuMath, InlinedFunctionsKeepTheirErrorBounds) {
  EXPECT_LE(worst_error([](Value x) { return apply(Exp, x); }, std::exp, false), 2);
  EXPECT_LE(worst_error([](Value x) { return apply(Log, x); }, std::log, false), 2);
  EXPECT_LE(worst_error([](Value x) { return apply(Tanh, x); }, std::tanh, false), 6);
  EXPECT_LE(worst_error([](Value x) { return apply(Erf, x); }, std::erf, false), 6);
  EXPECT_LE(worst_error([](Value x) { return apply(Sin, x); }, std::sin, false), 4);
  EXPECT_LE(worst_error([](Value x) { return 1 + apply(Exp, x); },
                        [](double x) { return 1 + std::exp(x); }, false),
            4);
  EXPECT_LE(worst_error([](Value x) { return apply(NormalCdf, x); },
                        [](double x) { return std::erfc(-x / std::sqrt(2)) / 2; }, true),
            3e-7);
}

TEST(CpuLoops, ViewsPadsAndShortConcatsAreFolded) {
  Builder b;
  const Value x = floats(b, {5, 12, 19});
  const Value moved = reshape(permute(slice(x, 2, 18, 9, -2), {2, 0, 1}), {45, 12});
  const Value joined = concat({pad(moved, {1, 2}, {0, 3}, 7.0), floats(b, {46, 6}) * 2}, 1);
  EXPECT_TRUE(cpu_agrees_in(1, {joined + 1}));
}

TEST(CpuLoops, LongChainsOfShufflesKeepTheirIndicesSmall) {
  for (int rounds : {11, 400}) {
    Builder b;
    Value x = floats(b, {2310});
    const Shape factors{35, 6, 77, 10, 33};
    for (int i = 0; i < rounds; ++i)
      x = transpose(reshape(x, {factors[i % 5], 2310 / factors[i % 5]}), 0, 1);
    EXPECT_TRUE(matches_interpreter(cpu::make_compiler, finish({x + 1}))) << rounds;
  }
}

TEST(CpuLoops, ScratchMemoryDoesNotGrowWithIdleThreads) {
  Builder b;
  const Value x = add_input(b, {DType::I8, {1 << 22}});
  const Graph graph = finish({slice(b.add(op::ArgSort{0, 1 << 22, true}, {x}), 0, 0, 3)});
  const Arrays inputs{array_of({DType::I8, {1 << 22}}, Numbers(1 << 22))};
  EXPECT_EQ(numbers(run(cpu::make_compiler, graph, inputs, 1000).value()[0]), (Numbers{0, 1, 2}));
}

TEST(CpuLoops, AnEpilogueLeavesAloneThePartsThatASliceCutsOff) {
  Builder b;
  const Value product = matmul(floats(b, {2, 8, 8, 16}), weights(b, {16, 16}));
  const Value kept = floats(b, {2, 8, 8, 16});
  const Value cut = reshape(reduce(Add, floats(b, {2, 2, 8, 16, 512}), {4}), {2, 2, 8, 16});
  EXPECT_TRUE(cpu_agrees_in(1, {product + slice(concat({kept, cut}, 1), 1, 0, 8)}));
}

TEST(CpuLoops, ADivisorThatIsZeroOnlyInThePaddingSpoilsNothing) {
  Builder b;
  const Value quotients = (add_input(b, {DType::I64, {7}}) + 50) / (b.iota(7) + 1);
  EXPECT_TRUE(cpu_agrees({reduce(Add, pad(quotients, {1}, {0}, int64_t{0}), {0})}));
}

TEST(CpuLoops, ManyKernelsThatDifferInAConstantShareCode) {
  Builder b;
  const Value x = floats(b, {13});
  std::vector<Value> parts;
  for (int i = 2; i < 200; ++i) parts.push_back(x * i);
  const int64_t before = counters.kernels_compiled;
  EXPECT_TRUE(matches_interpreter(cpu::make_compiler, finish({concat(parts, 0)})));
  EXPECT_LE(counters.kernels_compiled - before, 13);
}

TEST(CpuLoops, StridedLoadsAndStores) {
  for (int64_t step : {-1, 2, 3, 4, 5}) {
    Builder b;
    EXPECT_TRUE(cpu_agrees(
        {slice(floats(b, {20 * std::abs(step) + 1}), 0, step < 0 ? 20 : 0, 21, step) * 2}))
        << step;
  }
  Builder b;
  EXPECT_TRUE(cpu_agrees_in(1, {permute(floats(b, {3, 50, 41}), {1, 2, 0}) * 2}));
}

TEST(CpuLoops, TranspositionsOfEverySizeAndDType) {
  for (DType dtype : {DType::Bool, DType::F16, DType::F32, DType::I64}) {
    for (const Shape& shape :
         {Shape{2, 3, 70}, Shape{1, 37, 2}, Shape{3, 45, 67}, Shape{1, 9, 5}}) {
      Builder b;
      EXPECT_TRUE(cpu_agrees_in(1, {transpose(add_input(b, {dtype, shape}), 1, 2)}))
          << dtype << Listed{shape};
    }
  }
}

TEST(CpuLoops, TilesWhoseStoresInterleaveGoInBlocks) {
  for (const Shape& shape : {Shape{1, 40, 1031}, Shape{3, 21, 517}, Shape{2, 300, 301}}) {
    Builder b;
    const Value x = floats(b, shape);
    const Graph graph = finish({b.add(op::Layout{all_axes(3)}, {transpose(x, 1, 2) + 1})});
    const Arrays inputs = random_inputs(graph);
    const Arrays expected = run(interpreter::make_compiler, graph, inputs).value();
    const auto executable = cpu::make_compiler(host())->compile(graph);
    for (int threads : {1, 2, 7}) {
      EXPECT_TRUE(close(run(*executable, graph, inputs, threads).value()[0], expected[0], 0))
          << Listed{shape} << threads;
    }
  }
}

TEST(CpuLoops, BytesAreChosenByTheirPositions) {
  for (DType dtype : {DType::Bool, DType::U8}) {
    for (const int64_t diagonal : {-300, -1, 0, 70, 300}) {
      Builder b;
      const Value x = add_input(b, {dtype, {140, 251}});
      const Value offset = positions(x, 1) - positions(x, 0);
      EXPECT_TRUE(cpu_agrees({where(ge(offset, diagonal), x, 0), where(le(offset, diagonal), x, 0),
                              flip(pad(x, {1, 70}, {2, 130}, 1.0), 1)}))
          << dtype << diagonal;
    }
  }
}

TEST(CpuLoops, AMaskSkipsOnlyTheLoadsThatNothingElseUses) {
  for (const int64_t diagonal : {-65, 0, 63, 64}) {
    Builder b;
    const Value x = floats(b, {140, 251}), row = broadcast(floats(b, {251}), x.shape());
    const Value offset = positions(x, 1) - positions(x, 0), above = ge(offset, diagonal);
    EXPECT_TRUE(cpu_agrees({where(above, x, 0), where(le(offset, diagonal), x, 2) * 3,
                            where(above, x, 1) + x, where(above, row, x),
                            softmax(where(above, x, -9), 1), softmax(where(above, x, -9), 0)}))
        << diagonal;
  }
}

TEST(CpuLoops, FloatRemaindersAreExact) {
  const Numbers values{0.2,      -2,  6, 0,        -0.0, 1e-40, 3e38,
                       16777215, 0.6, 7, INFINITY, NAN,  -1e9,  0.1};
  for (DType dtype : {DType::F32, DType::F64}) {
    // One pair at a time, so that no hard case sends its neighbours to the C library.
    Builder b;
    const Value x = add_input(b, {dtype, {1}});
    const Graph graph = finish({apply(Rem, {x, add_input(b, {dtype, {1}})})});
    const auto executable = cpu::make_compiler(host())->compile(graph);
    for (double a : values) {
      for (double divisor : values) {
        const Arrays inputs{array_of({dtype, {1}}, {a}), array_of({dtype, {1}}, {divisor})};
        EXPECT_TRUE(close(run(*executable, graph, inputs).value()[0],
                          run(interpreter::make_compiler, graph, inputs).value()[0], 0))
            << a << " by " << divisor;
      }
    }
  }
}

TEST(CpuLoops, LongConcatsAreWrittenPartByPartWithOneFunction) {
  Builder b;
  std::vector<Value> parts(9);
  for (Value& part : parts) part = floats(b, {4, 11}) * 3.25;
  const Graph graph = finish({concat(parts, 1)});
  const int64_t before = counters.kernels_compiled;
  EXPECT_EQ(kernel_count(graph), 9);
  EXPECT_EQ(counters.kernels_compiled - before, 1);
  EXPECT_TRUE(cpu_agrees(graph));
}

TEST(CpuLoops, LargePartsTakeTurnsAndSharedValuesComeFirst) {
  Builder b;
  const Value x = floats(b, {3001, 61}), shared = apply(Exp, x);
  const Value edge = slice(x, 1, 2, 2, -1);
  EXPECT_TRUE(cpu_agrees({concat({edge, x, softmax(x, 1), shared * 2, shared, edge}, 1), shared}));
}

TEST(CpuLoops, NarrowPartsAreWrittenBesideTheirRows) {
  for (const Shape& size : {Shape{1, 16}, Shape{3, 37}, Shape{4, 131}, Shape{5, 70}}) {
    for (DType dtype : {DType::F32, DType::I64, DType::U8}) {
      Builder b;
      const Value x = add_input(b, {dtype, {3, 43, size[1]}});
      const Value left = slice(x, 2, size[0], size[0], -1), right = slice(x, 2, 2, size[0]);
      const Value counted = cast(positions(right, 2) + positions(right, 1), dtype) + right;
      EXPECT_TRUE(cpu_agrees({concat({left, x, right}, 2),
                              concat({x, counted, left, x + x, reduce(ScalarOp::Max, x, {2})}, 2)}))
          << dtype << Listed{size};
    }
  }
}

TEST(CpuLoops, GathersClampTheirIndicesAndChecksFail) {
  Builder b;
  const Value rows = add_input(b, {DType::I64, {6, 1}});
  const Value table = floats(b, {5, 21});
  const Value picked = b.add(op::Gather{{op::kIndexed, 1}}, {table, broadcast(rows, {6, 21})});
  const Value lanes =
      b.add(op::Gather{{0, op::kIndexed}}, {picked * 2, add_input(b, {DType::I64, {6, 19}})});
  Graph graph = finish({lanes});
  EXPECT_TRUE(matches_interpreter(cpu::make_compiler, graph));

  Builder c;
  const Value x = floats(c, {100});
  c.check(lt(x, 0.5));
  graph = finish({x + 1});
  EXPECT_FALSE(run(cpu::make_compiler, graph, random_inputs(graph)));
  EXPECT_TRUE(run(cpu::make_compiler, graph, {array_of({DType::F32, {100}}, Numbers(100))}));
}

TEST(CpuReductions, SoftmaxAndNormsAreOneKernelAlongAnyAxis) {
  for (const Shape& shape : {Shape{4, 3, 16}, Shape{7, 33, 133}, Shape{2, 5, 3}}) {
    for (int64_t axis : {0, 1, 2}) {
      Builder b;
      EXPECT_TRUE(cpu_agrees_in(1, {softmax(floats(b, shape) * 8, axis)})) << Listed{shape} << axis;
    }
    Builder b;
    const Value sum = floats(b, shape) + floats(b, shape);
    const Value scale = weights(b, {shape[2]});
    EXPECT_TRUE(cpu_agrees_in(1, {affine(normalize(sum, {2}, 1e-5), scale, scale), sum}));
  }
}

TEST(CpuReductions, EveryFoldOverEverySetOfAxes) {
  for (const Axes& axes : {Axes{0}, Axes{1}, Axes{2}, Axes{0, 2}, Axes{1, 2}, Axes{0, 1, 2}}) {
    Builder b;
    const Value x = floats(b, {5, 9, 37}), n = add_input(b, {DType::I32, {5, 9, 37}});
    EXPECT_TRUE(
        cpu_agrees({reduce(Add, x, axes), reduce(Max, x, axes), reduce(Mul, 1 + x / 64, axes),
                    reduce(Min, n, axes), reduce(Max, gt(n, 6), axes)}))
        << Listed{axes};
  }
}

TEST(CpuReductions, LongOnesAreSplitAndStayAccurate) {
  for (const Shape& shape : {Shape{1, 1'000'003}, Shape{70'001, 9}, Shape{515, 700}}) {
    Builder b;
    const Value x = floats(b, shape) + 1;
    EXPECT_TRUE(cpu_agrees({reduce(Add, x, {0}), reduce(Add, x, {1}), reduce(Max, x, {0, 1})}))
        << Listed{shape};
  }
}

TEST(CpuReductions, PoolingIsOneKernel) {
  Builder b;
  const Value padded = pad(floats(b, {2, 11, 13, 24}), {0, 1, 1, 0}, {0, 1, 1, 0}, -INFINITY);
  EXPECT_TRUE(
      cpu_agrees_in(1, {reduce(Max, windows(windows(padded, 1, 6, 2, 3), 2, 7, 2, 3), {4, 5})}));
}

TEST(CpuLoops, EmptyTensorsLeaveTheirIdentities) {
  Builder b;
  const Value none = floats(b, {3, 0});
  EXPECT_TRUE(cpu_agrees({none * 2, reduce(Max, none, {1}), matmul(none, floats(b, {0, 4})),
                          concat({none, floats(b, {3, 2})}, 1), pad(none, {0, 1}, {0, 1}, 5.0)}));
}

TEST(CpuLoops, ScansSortsAndScatters) {
  for (int64_t axis : {0, 1}) {
    Builder b;
    const Value x = floats(b, {70, 301}), n = add_input(b, {DType::I64, {70, 301}});
    const Value index = n + 8, updates = floats(b, {70, 301});
    const Axes axes = axis == 0 ? Axes{op::kIndexed, 1} : Axes{0, op::kIndexed};
    const Value by_row = broadcast(slice(index, 1, 0, 1), {70, 301});
    EXPECT_TRUE(cpu_agrees({b.add(op::Scan{Add, axis}, {x}), b.add(op::Scan{Max, axis}, {n}),
                            b.add(op::ArgSort{axis, x.extent(axis), false}, {x}),
                            b.add(op::ArgSort{axis, 3, true}, {n}),
                            b.add(op::Scatter{axes, Add}, {x, updates, index}),
                            b.add(op::Scatter{axes}, {x, updates, by_row})}))
        << axis;
  }
}

TEST(CpuLoops, GathersFromAViewThatALaterKernelStores) {
  Builder b;
  const Value view = reshape(b.add(op::Scan{Add, 0}, {floats(b, {24})}), {4, 6});
  const Value index = add_input(b, {DType::I64, {4, 5}});
  const Value picked = b.add(op::Gather{{0, op::kIndexed}}, {view, index});
  EXPECT_TRUE(cpu_agrees({view, picked, -view}));
}

TEST(CpuLoops, SizesAndScalarsThatVaryShareCode) {
  const auto compiler = make_avx2_shaped(host());
  const int64_t before = counters.kernels_compiled;
  for (int64_t length = 40; length < 240; ++length) {
    Builder b;
    const Value x = floats(b, {length, length + 3});
    const Graph graph = finish({softmax(x * (static_cast<double>(length) / 7), 1)});
    const Arrays inputs = random_inputs(graph);
    const Array expected = run(interpreter::make_compiler, graph, inputs).value()[0];
    ASSERT_TRUE(close(run(*compiler->compile(graph), graph, inputs, 2).value()[0], expected, 1e-5));
  }
  EXPECT_LE(counters.kernels_compiled - before, 5);
}

}  // namespace
}  // namespace glow::testing
