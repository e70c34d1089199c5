#include "torch_glow/ir/rewrite.h"
#include "torch_glow/passes/passes.h"

namespace glow {
namespace {

// What `x` was widened from, or `x` itself.
Value before_widening(Value x) {
  const bool is_widened =
      x.node().is_map(ScalarOp::Cast) && size_of(x.operand(0).dtype()) < size_of(x.dtype());
  return is_widened ? x.operand(0) : x;
}

Value narrow_scan(op::Scan scan, Value x) {
  const Value narrow = before_widening(x);
  if (!scan.positions) scan.dtype = scan.dtype.value_or(x.dtype());
  return x.builder->add(scan, {!scan.positions || is_half(narrow.dtype()) ? narrow : x});
}

// The node that gives `wide` rounded to a half type, if there is one.
std::optional<Value> rounded(Value wide, DType half) {
  Builder& builder = *wide.builder;
  Op op = wide.node().op;
  std::vector<Value> operands;
  for (NodeId operand : wide.node().operands) operands.push_back({&builder, operand});
  if (auto* scan = std::get_if<op::Scan>(&op)) {
    scan->dtype = half;
  } else if (auto* sum = std::get_if<op::BagSum>(&op)) {
    sum->dtype = half;
  } else if (std::holds_alternative<op::Scatter>(op)) {
    for (const size_t i : {0, 1}) {
      operands[i] = before_widening(operands[i]);
      if (operands[i].dtype() != half) return std::nullopt;
    }
  } else {
    return std::nullopt;
  }
  return builder.add(std::move(op), operands);
}

}  // namespace

Graph absorb_casts(const Graph& graph, const PassOptions& options) {
  if (options.for_gpu) return graph;
  const std::vector<int> uses = use_counts(graph);
  return rewrite(
      graph, [&](Builder&, NodeId id, const std::vector<Value>& operands) -> std::optional<Value> {
        const Node& node = graph[id];
        if (const auto* scan = node.as<op::Scan>()) return narrow_scan(*scan, operands[0]);
        if (!node.is_map(ScalarOp::Cast) || !is_half(node.type.dtype) ||
            operands[0].dtype() != DType::F32 || uses[node.operands[0]] > 1) {
          return std::nullopt;
        }
        return rounded(operands[0], node.type.dtype);
      });
}

}  // namespace glow
