#include "torch_glow/passes/passes.h"

#include <algorithm>

#include "backends/interpreter/backend.h"
#include "tests/cpp/harness.h"
#include "torch_glow/ir/composites.h"
#include "torch_glow/kernels/schedule.h"
#include "torch_glow/passes/fold_constants.h"
#include "torch_glow/runtime/memory_plan.h"

namespace glow::testing {
namespace {

using enum ScalarOp;

template <typename Kind>
int64_t count(const Graph& graph) {
  return std::ranges::count_if(graph.nodes, [](const Node& node) { return node.is<Kind>(); });
}

int64_t count(const Graph& graph, ScalarOp op) {
  return std::ranges::count_if(graph.nodes, [&](const Node& node) { return node.is_map(op); });
}

// The rewritten graph, once the Interpreter has given the same answers for both.
Graph checked(Graph (*pass)(const Graph&, const PassOptions&), const Graph& graph) {
  Graph result = remove_dead_nodes(pass(graph, {}));
  const Arrays inputs = random_inputs(graph);
  const Arrays expected = run(interpreter::make_compiler, graph, inputs).value();
  const Arrays actual = run(interpreter::make_compiler, result, inputs).value();
  for (size_t i = 0; i < expected.size(); ++i) EXPECT_TRUE(close(actual[i], expected[i], 1e-5));
  return result;
}

Value input(Builder& b, Shape shape, Binding binding = Binding::Activation) {
  return add_input(b, {DType::F32, std::move(shape)}, binding);
}

struct NormedConv {
  Value conv, normed;
};

NormedConv normed_conv(Builder& b, Binding statistics) {
  const Value x = input(b, {2, 8, 5, 5});
  const Value filters = input(b, {2, 3, 4, 3, 3}, Binding::Live);
  const Value conv = b.add(op::Conv{{1, 1}, {1, 1}, {1, 1}, {1, 1}}, {x, filters});
  const Value biased = conv + per_channel(input(b, {6}, Binding::Live), 4);
  const Value mean = input(b, {6}, statistics);
  return {conv, batch_norm(biased, mean, mean + 2, std::nullopt, std::nullopt, 1e-5)};
}

bool scales_activations(const Graph& graph) {
  return std::ranges::any_of(
      graph.nodes, [](const Node& node) { return node.is_map(MulAdd) && node.type.rank() == 4; });
}

TEST(Passes, DeadNodesGoButChecksStay) {
  Builder b;
  const Value x = input(b, {4});
  apply(Exp, x);
  b.check(lt(x, 2));
  const Graph graph = remove_dead_nodes(finish({x * 2}));
  EXPECT_EQ(count(graph, Exp), 0);
  EXPECT_EQ(count(graph, Lt), 1);
}

TEST(Passes, EqualNodesMergeButZerosOfEitherSignDoNot) {
  Builder b;
  const Value x = input(b, {4});
  const Graph graph = checked(
      merge_common_nodes, finish({apply(Exp, x + 0.0), apply(Exp, x + 0.0), apply(Exp, x + -0.0)}));
  EXPECT_EQ(count(graph, Exp), 2);
}

TEST(Passes, BatchNormFoldsIntoItsConvolution) {
  Builder b;
  EXPECT_FALSE(
      scales_activations(checked(fold_batch_norm, finish({normed_conv(b, Binding::Live).normed}))));
}

TEST(Passes, BatchNormStaysWhenTheConvolutionIsSharedOrTheStatisticsAreInputs) {
  Builder shared, varying;
  const NormedConv both = normed_conv(shared, Binding::Live);
  EXPECT_TRUE(scales_activations(checked(fold_batch_norm, finish({both.normed, both.conv}))));
  EXPECT_TRUE(scales_activations(
      checked(fold_batch_norm, finish({normed_conv(varying, Binding::Activation).normed}))));
}

TEST(Passes, OnlyThinProductsAreExpanded) {
  for (Binding binding : {Binding::Live, Binding::Frozen}) {
    Builder b;
    const Value row = input(b, {1, 9}), matrix = input(b, {9, 20}, binding);
    const Graph graph = checked(expand_thin_products,
                                finish({matmul(row, matrix), matmul(input(b, {5, 9}), matrix)}));
    EXPECT_EQ(count<op::MatMul>(graph), binding == Binding::Live ? 1 : 2);
  }
}

TEST(Passes, OnlyLongReductionsWithFewResultsAreSplit) {
  Builder few, many;
  EXPECT_EQ(count<op::Reduce>(
                checked(split_reductions, finish({reduce(Add, input(few, {2, 70'001}) + 1, {1})}))),
            3);
  EXPECT_EQ(count<op::Reduce>(
                checked(split_reductions, finish({reduce(Add, input(many, {300, 300}) + 1, {1})}))),
            1);
}

TEST(Passes, LayoutsKeepTheMeaningAndCopyOnlyWhatMustMove) {
  Builder b;
  const Value x = input(b, {7, 9}), matrix = input(b, {9, 21}, Binding::Frozen);
  // The two products share one packed copy, and the transposed rows need one more.
  const Graph graph =
      checked(assign_layouts,
              finish({matmul(x, matrix), matmul(transpose(input(b, {9, 4}), 0, 1), matrix)}));
  EXPECT_EQ(count<op::Layout>(graph), 2);
}

TEST(Passes, WinogradIsOnlyForPlain3x3ConvolutionsOnWeights) {
  const auto is_rewritten = [](int64_t window, int64_t stride, Binding binding) {
    Builder b;
    const Value x = input(b, {1, 64, 28, 28});
    const Graph graph = finish({b.add(op::Conv{{stride, stride}, {1, 1}, {1, 1}, {1, 1}},
                                      {x, input(b, {1, 64, 64, window, window}, binding)})});
    return use_winograd(graph, {.winograd = true}) != graph;
  };
  EXPECT_TRUE(is_rewritten(3, 1, Binding::Live));
  EXPECT_FALSE(is_rewritten(5, 1, Binding::Live));
  EXPECT_FALSE(is_rewritten(3, 2, Binding::Live));
  EXPECT_FALSE(is_rewritten(3, 1, Binding::Activation));
}

TEST(Passes, WorkOnWeightsAloneIsTakenOut) {
  Builder b;
  const Folded folded =
      fold_constants(optimize(finish({normed_conv(b, Binding::Live).normed}), {}));
  EXPECT_EQ(folded.constants.size(), 2);  // The packed filters and the shift.
  EXPECT_EQ(count(remove_dead_nodes(folded.main), Sqrt), 0);
}

TEST(Passes, WeightsAreNotBlownUpAheadOfTime) {
  Builder b;
  const Value x = input(b, {1000, 1000}), vector = input(b, {1000}, Binding::Frozen);
  const Folded folded = fold_constants(finish({x + vector * reshape(vector, {1000, 1})}));
  EXPECT_TRUE(folded.constants.empty());
}

TEST(MemoryPlan, AChainNeedsTwoBuffers) {
  Builder b;
  Value x = input(b, {32, 64});
  const Value matrix = input(b, {64, 64}, Binding::Frozen);
  for (int layer = 0; layer < 8; ++layer) x = maximum(matmul(x, matrix), 0);
  const Folded folded = fold_constants(optimize(finish({x}), {}));
  EXPECT_EQ(plan_memory(make_schedule(folded.main, folded.strides)).bytes, 2 * 32 * 64 * 4);
}

}  // namespace
}  // namespace glow::testing
