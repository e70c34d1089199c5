#include "quantization/convert_to_fp16.h"

#include <algorithm>
#include <cmath>

#include "backends/interpreter/backend.h"
#include "tests/cpp/harness.h"

namespace glow::testing {
namespace {

using enum DType;

Numbers run_converted(const Graph& graph, bool clip, const Arrays& inputs) {
  return numbers(run(interpreter::make_compiler, convert_to_fp16(graph, clip), inputs).value()[0]);
}

std::vector<TensorType> casts_to_f16(const Graph& graph) {
  std::vector<TensorType> types;
  for (const Node& node : graph.nodes) {
    if (node.is_map(ScalarOp::Cast) && node.type.dtype == F16) types.push_back(node.type);
  }
  return types;
}

TEST(ConvertToFp16, RoundsOperandsButNotSums) {
  Builder b;
  const TensorType type{F32, {1, 2}};
  const Value x = add_input(b, type);
  const Graph graph = finish({matmul(x, transpose(x, 0, 1))});
  EXPECT_EQ(run_converted(graph, false, {array_of(type, {2049, 1})}), Numbers{2048 * 2048 + 1});
}

TEST(ConvertToFp16, ClipsOnRequest) {
  Builder b;
  const TensorType type{F32, {4, 1}};
  const Graph graph = finish({matmul(add_input(b, type), b.fill(1.0, F32, {1, 1}))});
  const Arrays inputs{array_of(type, {1e5, -INFINITY, 3, NAN})};
  const auto gives = [&](bool clip, const Numbers& expected) {
    return close(array_of(type, run_converted(graph, clip, inputs)), array_of(type, expected), 0);
  };
  EXPECT_TRUE(gives(false, {INFINITY, -INFINITY, 3, NAN}));
  EXPECT_TRUE(gives(true, {65504, -65504, 3, NAN}));
}

TEST(ConvertToFp16, CastsAWeightOnceAndBeforeItsViews) {
  Builder b;
  const Value w = add_input(b, {F32, {2, 3}}, Binding::Live);
  const Value x = add_input(b, {F16, {5, 4, 3}});
  const Value hidden = matmul(x, broadcast(transpose(w, 0, 1), {5, 3, 2}));
  const Graph converted = convert_to_fp16(finish({matmul(hidden, w)}), false);
  EXPECT_EQ(casts_to_f16(converted), (std::vector<TensorType>{{F16, {2, 3}}, {F16, {20, 2}}}));
}

TEST(ConvertToFp16, NarrowsTablesOfWeightsOnly) {
  const auto looked_up = [](Binding binding) {
    Builder b;
    const Value table = add_input(b, {F32, {1}}, binding);
    const Graph graph = finish({b.add(op::Gather{{op::kIndexed}}, {table, b.iota(1)})});
    return run_converted(graph, false, {array_of({F32, {1}}, {2049})});
  };
  EXPECT_EQ(looked_up(Binding::Frozen), Numbers{2048});
  EXPECT_EQ(looked_up(Binding::Activation), Numbers{2049});
}

TEST(ConvertToFp16, LeavesTheAttentionMask) {
  Builder b;
  const Value x = add_input(b, {F32, {2, 4}}), mask = add_input(b, {F32, {2, 2}});
  const Graph converted = convert_to_fp16(finish({b.add(op::Attention{}, {x, x, x, mask})}), false);
  EXPECT_EQ(casts_to_f16(converted), (std::vector<TensorType>{{F16, {2, 4}}}));
}

TEST(ConvertToFp16, LeavesPointwiseAndF64Work) {
  Builder b;
  const Value x = add_input(b, {F32, {2, 2}}, Binding::Frozen), wide = cast(x, F64);
  const Graph graph = finish({reduce(ScalarOp::Add, x * x, {1}), matmul(wide, wide)});
  EXPECT_EQ(convert_to_fp16(graph, true), graph);
}

}  // namespace
}  // namespace glow::testing
