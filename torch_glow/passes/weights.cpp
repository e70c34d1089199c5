#include "torch_glow/passes/weights.h"

#include <algorithm>

#include "torch_glow/kernels/coordinates.h"

namespace glow {
namespace {

// With more rows, panels are copied several times over, and hashing weights is little beside the
// work.
constexpr int64_t kMostRows = 512;
// Small live filters that meet this many pixels are better hashed, and kept with their batch norm
// folded in: 1 to 3% on five image networks, on Zen 5.
constexpr int64_t kManyPixels = 128, kSmallFilterBytes = 2 << 20;
// Shallower products are bound by their stores, which want many panels side by side.
constexpr int64_t kLeastDepth = 32;

}  // namespace

int64_t input_count(const Graph& graph) {
  int64_t count = 0;
  for (const Node& node : graph.nodes) {
    if (const auto* input = node.as<op::Input>()) count = std::max(count, input->index + 1);
  }
  return count;
}

std::vector<Binding> node_bindings(const Graph& graph) {
  std::vector<Binding> bindings;
  extend_bindings(graph, bindings);
  return bindings;
}

void extend_bindings(const Graph& graph, std::vector<Binding>& bindings) {
  for (const Node& node : std::span(graph.nodes).subspan(bindings.size())) {
    const auto* input = node.as<op::Input>();
    Binding binding = input != nullptr ? input->binding : Binding::Frozen;
    for (NodeId operand : node.operands) binding = std::min(binding, bindings[operand]);
    bindings.push_back(binding);
  }
}

std::optional<Value> channel_vector(Value value) {
  if (const auto* reindex = value.node().as<op::Reindex>()) {
    for (const auto& term : reindex->terms) {
      if (term.axis != 1) return std::nullopt;
    }
  } else if (numel(value.shape()) != value.extent(1)) {
    return std::nullopt;
  }
  for (int64_t axis = 0; axis < value.rank(); ++axis) {
    if (axis != 1) value = slice(value, axis, 0, 1);
  }
  return reshape(value, {value.extent(1)});
}

bool is_packed_as_it_goes(const Graph& graph, const std::vector<Binding>& bindings,
                          const Node& product) {
  if (!product.is<op::MatMul, op::Conv>()) return false;
  const NodeId b = product.operands[1];
  const DType dtype = graph[b].type.dtype;
  if (graph[product.operands[0]].type.dtype != dtype || !is_float(dtype) || dtype == DType::F16 ||
      bindings[b] == Binding::Frozen ||
      (bindings[b] == Binding::Live && !graph[base_of(graph, b)].is<op::Input>())) {
    return false;
  }
  const Shape &weights = graph[b].type.shape, &result = product.type.shape;
  if (product.is<op::MatMul>()) {
    // Tiles of pairs are so fast that they need their weights prefetched, as packed ones are.
    return ((bindings[b] == Binding::Activation && dtype != DType::BF16) ||
            result.end()[-2] <= kMostRows) &&
           weights.end()[-2] >= kLeastDepth;
  }
  const bool pointwise = numel(weights) == result[1] * weights[2];
  const bool is_kept = bindings[b] == Binding::Live && graph[b].type.bytes() <= kSmallFilterBytes &&
                       numel(result) >= kManyPixels * result[1];
  return pointwise && !is_kept && numel(result) <= kMostRows * result[1] &&
         weights[2] >= kLeastDepth;
}

}  // namespace glow
