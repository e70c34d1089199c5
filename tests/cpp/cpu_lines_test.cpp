// Scans, scatters, bags and gathers in each of their forms.
#include "tests/cpp/cpu_harness.h"
#include "torch_glow/ir/movement.h"

namespace glow::testing {
namespace {

using enum DType;
using enum ScalarOp;

Value in_range(Value index, int64_t extent) {
  index.builder->check(ge(index, 0) & lt(index, extent));
  return index;
}

TEST(CpuLines, ScansAlongAndAcrossVectors) {
  for (const DType dtype : {F32, F64, F16, I8, I64, Bool}) {
    Builder b;
    const Value x = add_input(b, {dtype, {3, 5, 83}});
    std::vector<Value> results;
    for (const int64_t axis : {0, 2}) {
      results.push_back(b.add(op::Scan{Min, axis}, {x}));
      results.push_back(b.add(op::Scan{Max, axis, true}, {x}));
      results.push_back(b.add(op::Scan{Add, axis, false, is_float(dtype) ? F64 : I64}, {x}));
    }
    EXPECT_TRUE(cpu_agrees(results)) << dtype;
  }
}

TEST(CpuLines, ScansOfLinesThatAreTransposedInRegisters) {
  for (const DType dtype : {F32, F64, F16, I8, Bool}) {
    for (const Shape& shape :
         {Shape{7, 2}, Shape{37, 6}, Shape{2, 19, 8}, Shape{9, 9}, Shape{17, 32}, Shape{21, 45}}) {
      Builder b;
      const Value x = add_input(b, {dtype, shape});
      const int64_t axis = x.rank() - 1;
      const op::Scan sum{Add, axis, false, is_float(dtype) ? F64 : I64};
      EXPECT_TRUE(
          cpu_agrees({b.add(sum, {x}), b.add(sum, {slice(x, axis, 1, shape.back() - 1)}),
                      b.add(op::Scan{Min, axis}, {x}), b.add(op::Scan{Max, axis, true}, {x})}))
          << dtype << Listed{shape};
    }
  }
}

TEST(CpuLines, ShortLinesOfWhichSomeAreSortedAlready) {
  Builder b;
  const Value rising = b.add(op::Scan{Max, 1}, {floats(b, {70, 9})});
  const Value last_differs = concat({slice(rising, 1, 0, 8), floats(b, {70, 1})}, 1);
  const Value x = concat({rising, -rising, last_differs, b.fill(1.0, F32, {37, 9})}, 0);
  EXPECT_TRUE(
      cpu_agrees({b.add(op::ArgSort{1, 9, false}, {x}), b.add(op::ArgSort{1, 4, true}, {x})}));
}

TEST(CpuLines, CastsAroundAScanOrAScatterTakeNoKernels) {
  Builder b;
  // Whole numbers, whose sums have one rounding in any order.
  const Value x = cast(add_input(b, {I8, {300, 45}}), BF16), wide = cast(x, F32);
  const Value rows = broadcast(add_input(b, {I64, {300, 1}}), x.shape());
  const Value sums = b.add(op::Scatter{{op::kIndexed, 1}, Add}, {wide, wide, rows});
  EXPECT_TRUE(cpu_agrees_in(3, {cast(sums, BF16), cast(b.add(op::Scan{Add, 1}, {wide}), BF16)}));
}

TEST(CpuLines, AScanThatIsAlsoWantedWideIsRoundedAfterwards) {
  Builder b;
  const Value sums = b.add(op::Scan{Add, 1}, {cast(add_input(b, {I8, {9, 45}}), F32)});
  EXPECT_TRUE(cpu_agrees_in(2, {sums, cast(sums, F16)}));
}

TEST(CpuLines, AScatterChecksItsOwnIndices) {
  // The check may allow less than the scatter does, and then has to stay.
  for (const int64_t allowed : {5, 4}) {
    Builder b;
    const Value index = in_range(add_input(b, {I64, {3}}), allowed);
    const Graph graph =
        finish({b.add(op::Scatter{{op::kIndexed}, Add}, {floats(b, {5}), floats(b, {3}), index})});
    EXPECT_EQ(kernel_count(graph), allowed == 5 ? 1U : 2U);
    Arrays inputs = random_inputs(graph);
    for (const int64_t last : {-1, 3, 4, 5}) {
      inputs[0] = array_of({I64, {3}}, {0, 1, static_cast<double>(last)});
      EXPECT_EQ(run(cpu::make_compiler, graph, inputs).has_value(), last >= 0 && last < allowed);
    }
  }
}

TEST(CpuLines, GathersWithAndWithoutIndicesToClamp) {
  for (const DType dtype : {U8, F32, F64}) {
    Builder b;
    const Value x = add_input(b, {dtype, {7, 16}});
    const Value inside = cast(add_input(b, {U8, {7, 45}}), I64), any = add_input(b, {I64, {7, 45}});
    EXPECT_TRUE(cpu_agrees({take_along(x, 1, inside), take_along(x, 1, any)})) << dtype;
  }
}

TEST(CpuLines, BagsOfEachFloatType) {
  for (const DType dtype : {F16, F32, F64}) {
    Builder b;
    const Value table = cast(add_input(b, {I8, {8, 283}}), dtype);
    const Value places = add_input(b, {I64, {40}});
    EXPECT_TRUE(cpu_agrees({b.add(op::BagSum{.dtype = dtype}, {table, places, b.iota(6) * 7})}))
        << dtype;
  }
}

}  // namespace
}  // namespace glow::testing
