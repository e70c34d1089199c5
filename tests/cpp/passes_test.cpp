#include "torch_glow/passes/passes.h"

#include <algorithm>
#include <random>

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

TEST(Passes, ARowThatMeetsManyColumnsIsStoredFirst) {
  for (int64_t columns : {20, 300}) {
    Builder b;
    const Value row = input(b, {1, 9}), matrix = input(b, {9, columns}, Binding::Live);
    const Graph graph =
        checked(expand_thin_products, finish({matmul(row * row, matrix), matmul(row, matrix)}));
    EXPECT_EQ(count<op::Layout>(graph), columns == 300 ? 1 : 0);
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

TEST(Passes, WinogradIsOnlyForPlain3x3Convolutions) {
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
  EXPECT_TRUE(is_rewritten(3, 1, Binding::Activation));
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

int64_t product_rows(const Graph& graph) {
  int64_t rows = 0;
  for (const Node& node : graph.nodes) rows += node.is<op::MatMul>() ? node.type.shape[0] : 0;
  return rows;
}

// A transformer's last layer on 3 sequences of 7 tokens.
Value last_layer(Builder& b, bool causal) {
  const auto linear = [&](Value x) {
    return reshape(matmul(reshape(x, {21, 8}), input(b, {8, 8}, Binding::Frozen)), {3, 7, 8});
  };
  const auto heads = [](Value x) { return transpose(reshape(x, {3, 7, 2, 4}), 1, 2); };
  const Value x = input(b, {3, 7, 8}), query = heads(linear(x)), key = heads(linear(x));
  const Value mixed = b.add(op::Attention{0.5, causal}, {query, key, key, input(b, {3, 1, 7, 7})});
  const Value y = normalize(x + linear(reshape(transpose(mixed, 1, 2), {3, 7, 8})), {2}, 1e-5);
  return y + linear(gelu(y));
}

TEST(CropUnread, OneTokenNeedsOnlyTheKeysOfTheOthers) {
  for (bool causal : {false, true}) {
    Builder b;
    const Graph graph = finish({slice(last_layer(b, causal), 1, 6, 1)});
    EXPECT_EQ(product_rows(checked(crop_unread, graph)), causal ? 2 * 21 + 2 * 3 : 21 + 3 * 3);
  }
}

TEST(CropUnread, LeavesWhatAnotherOutputReads) {
  Builder b;
  const Value y = last_layer(b, false);
  const Graph graph = finish({slice(y, 1, 0, 1), y});
  EXPECT_EQ(crop_unread(graph), graph);
}

TEST(CropUnread, AnyViewsOfAProductKeepTheirValues) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): a test must repeat.
  const auto below = [&](int64_t count) { return static_cast<int64_t>(random() % count); };
  const auto view = [&](Value x) {
    const int64_t axis = below(x.rank()), extent = x.extent(axis), step = 1 + below(3);
    const int64_t start = below(extent), count = 1 + below(ceil_div(extent - start, step));
    switch (below(7)) {
      case 0: return transpose(x, axis, below(x.rank()));
      case 1: return slice(x, axis, start, start + 1, -1);
      case 2: return windows(x, axis, extent - start, 1, start + 1);
      case 3: return x - reduce(Max, x, {axis});
      case 4: return reshape(x, {numel(x.shape()) / extent, 1, extent});
      default: return slice(x, axis, start, count, step);
    }
  };
  int cropped = 0;
  for (int round = 0; round < 400; ++round) {
    Builder b;
    const Value product = matmul(input(b, {12, 3}), input(b, {3, 4})) + 1;
    std::vector<Value> outputs(1 + below(2), reshape(product, {2, 3, 2, 4}));
    for (Value& x : outputs) x = view(view(view(x))) * 2;
    cropped += product_rows(checked(crop_unread, finish(outputs))) < 12 ? 1 : 0;
  }
  EXPECT_GT(cropped, 40);
}

TEST(GatherFirst, ALossReadsTheLogitsUnlessItsLogarithmsAreWantedToo) {
  for (bool wanted : {false, true}) {
    Builder b;
    const Value logs = log_softmax(input(b, {5, 40}) * 2, 1);
    const Value labels = add_input(b, {DType::I64, {5, 1}});
    const Value picked = b.add(op::Gather{{0, op::kIndexed}}, {logs, labels});
    const Graph graph = checked(gather_first, finish({wanted ? logs : mean(logs, {1}), picked}));
    const auto reads_input = [&](const Node& node) {
      return node.is<op::Gather>() && graph[node.operands[0]].is<op::Input>();
    };
    EXPECT_EQ(std::ranges::any_of(graph.nodes, reads_input), !wanted);
  }
}

TEST(ScaleWeights, TakesAScaleOnlyIfAllImagesShareIt) {
  for (int64_t scales : {1, 2}) {
    Builder b;
    const Value scaled = input(b, {scales, 6, 1, 1}) * input(b, {2, 6, 5, 5});
    const Graph graph = finish({conv(scaled, weights(b, {1, 3, 6, 1, 1}), 1, 0)});
    const Graph result = checked(scale_weights, graph);
    const Node& convolution = result[result.outputs[0].node];
    EXPECT_EQ(result[convolution.operands[0]].is<op::Input>(), scales == 1);
  }
}

TEST(WidenShortAxes, FiresOnAGroupNormOnlyWithItsChannelsLast) {
  for (bool last : {true, false}) {
    Builder b;
    const Value x = last ? permute(input(b, {2, 9, 9, 12}), {0, 3, 1, 2}) : input(b, {2, 12, 9, 9});
    const Graph graph = finish({normalize(reshape(x, {2, 4, 3, 9, 9}), {2, 3, 4}, 1e-5)});
    EXPECT_EQ(count<op::Reduce>(checked(widen_short_axes, graph)), last ? 4 : 2);
  }
}

// Heads that are put side by side again, and multiplied from the left or also from the right.
Graph products_of_joined_heads(bool both) {
  Builder b;
  const Value joined = reshape(transpose(input(b, {2, 3, 20, 16}), 1, 2), {40, 48});
  b.output(matmul(joined, input(b, {48, 5})), {5, 1});
  if (both) b.output(matmul(transpose(joined, 0, 1), input(b, {40, 5})), {5, 1});
  return b.finish();
}

TEST(Passes, TwoProductsShareOneCopyOfAReshapedTensor) {
  EXPECT_EQ(count<op::Layout>(checked(share_reshaped_copies, products_of_joined_heads(true))), 1);
}

TEST(Passes, OneProductChoosesItsOwnCopyOfAReshapedTensor) {
  EXPECT_EQ(count<op::Layout>(checked(share_reshaped_copies, products_of_joined_heads(false))), 0);
}

}  // namespace
}  // namespace glow::testing
