// What a plan keeps of fp16 and int8 weights.
#include "quantization/convert_to_fp16.h"
#include "quantization/use_integers.h"
#include "tests/cpp/harness.h"
#include "torch_glow/ir/quantized.h"
#include "torch_glow/passes/fold_constants.h"
#include "torch_glow/passes/passes.h"

namespace glow::testing {
namespace {

constexpr int64_t kWords = 4096, kWidth = 64, kTokens = 3;

// A decoder's first and last layers, which share their weights.
Graph tied(Value table) {
  Builder& b = *table.builder;
  const Value ids = broadcast(add_input(b, {DType::I64, {kTokens, 1}}), {kTokens, kWidth});
  const Value rows = b.add(op::Gather{{op::kIndexed, 1}}, {table, ids});
  return finish({matmul(rows, transpose(table, 0, 1))});
}

double bytes_kept_per_weight(const Graph& graph) {
  int64_t bytes = 0;
  for (const Graph& constant : fold_constants(optimize(graph, {})).constants)
    bytes += constant[constant.outputs[0].node].type.bytes();
  return static_cast<double>(bytes) / (kWords * kWidth);
}

TEST(NarrowWeights, ATiedInt8TableIsKeptAsCodes) {
  Builder b;
  const Value table = weights(b, {kWords, kWidth}), scale = weights(b, {kWords, 1});
  const Value zero = b.fill(int64_t{0}, DType::I32);
  const Graph graph =
      tied(dequantize(quantize(table, scale, zero, -128, 127, Rounding::ThenShift)));
  EXPECT_GE(bytes_kept_per_weight(graph), 4);
  EXPECT_LT(bytes_kept_per_weight(use_integers(graph, {})), 2.2);
}

TEST(NarrowWeights, ATiedFp16TableIsKeptInHalves) {
  Builder b;
  EXPECT_EQ(bytes_kept_per_weight(convert_to_fp16(tied(weights(b, {kWords, kWidth})), false)), 4);
}

TEST(NarrowWeights, RoundedRowsAreWidenedButNotTheCallersOwnOrAGpus) {
  const auto rows_after = [](DType given, const PassOptions& options) {
    Builder b;
    const Value x = cast(add_input(b, {given, {5, 7}}), DType::F16);
    const Graph graph = widen_rows(finish({matmul(x, weights(b, {7, 3}))}), options);
    return graph[graph[graph.outputs[0].node].operands[0]].type.dtype;
  };
  EXPECT_EQ(rows_after(DType::F32, {}), DType::F32);
  EXPECT_EQ(rows_after(DType::F16, {}), DType::F16);
  EXPECT_EQ(rows_after(DType::F32, {.for_gpu = true}), DType::F16);
}

}  // namespace
}  // namespace glow::testing
