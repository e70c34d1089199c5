// The limits here follow from Intel's documented throughput, and none has been measured. AMX makes
// 512 multiply-adds of BF16 numbers in a cycle, and two vector instructions make 64.
#include "backends/cpu/matrix_units.h"

#include "torch_glow/ir/error.h"

namespace glow::cpu {
namespace {

// One instruction's rows and columns, and its depth.
constexpr int64_t kTileSide = 16, kTileDepth = 32;
// Vectors take about 100 microseconds for these, beside which eager's calls cost little.
constexpr double kLeastTerms = 1 << 24;
// If eager takes half our time for the products, it saves a cycle on this many terms. That is about
// what fusion saves on each result, in the passes over it that follow.
constexpr double kTermsPerResult = 128;

}  // namespace

void leave_to_matrix_units(const Graph& graph, const Target& target) {
  if (!target.bf16_tiles) return;
  double terms = 0, results = 0;
  for (const Node& node : graph.nodes) {
    if (!node.is<op::MatMul, op::Conv>()) continue;
    const TensorType &a = graph[node.operands[0]].type, &b = graph[node.operands[1]].type;
    const bool is_conv = node.is<op::Conv>();
    const int64_t count = numel(node.type.shape);
    if (count == 0) continue;
    const int64_t columns = is_conv ? b.shape[1] : b.shape.back();
    const int64_t depth = is_conv ? numel(b.shape) / (b.shape[0] * columns) : a.shape.back();
    const int64_t rows = is_conv ? count / node.type.shape[1] : node.type.shape.end()[-2];
    results += static_cast<double>(count);
    if (a.dtype == DType::BF16 && b.dtype == DType::BF16 && std::min(rows, columns) >= kTileSide &&
        depth >= kTileDepth)
      terms += static_cast<double>(count) * static_cast<double>(depth);
  }
  decline_unless(terms < std::max(kLeastTerms, kTermsPerResult * results),
                 "PyTorch multiplies large bfloat16 matrices with this processor's AMX, and the "
                 "CPU backend does not");
}

}  // namespace glow::cpu
