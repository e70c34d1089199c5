#include "torch_glow/ir/graph.h"

#include <limits>

#include "torch_glow/ir/numbers.h"

namespace glow {

Literal identity(ScalarOp combine, DType dtype) {
  if (combine == ScalarOp::Add) return Literal::of(int64_t{0}, dtype);
  if (combine == ScalarOp::Mul) return Literal::of(int64_t{1}, dtype);
  const bool greatest = combine == ScalarOp::Min;
  if (is_float(dtype)) {
    return Literal::of(greatest ? kInfinity : -kInfinity, dtype);
  }
  if (!is_signed(dtype)) return Literal::of(int64_t{greatest ? -1 : 0}, dtype);
  const int64_t most = std::numeric_limits<int64_t>::max() >> (64 - 8 * size_of(dtype));
  return {greatest ? most : -most - 1};
}

std::vector<int> use_counts(const Graph& graph) {
  std::vector<int> counts(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    for (NodeId operand : node.operands) ++counts[operand];
  }
  for (const Output& output : graph.outputs) ++counts[output.node];
  for (NodeId check : graph.checks) ++counts[check];
  return counts;
}

}  // namespace glow
