#include "backends/cuda/rewrites.h"

#include <algorithm>

#include "backends/cuda/expand_bags.h"
#include "backends/cuda/steps/step.h"
#include "torch_glow/ir/composites.h"
#include "torch_glow/ir/movement.h"
#include "torch_glow/ir/rewrite.h"

namespace glow::cuda {
namespace {

Value in_products(const op::Attention& attention, const std::vector<Value>& operands) {
  const Value weights = safe_softmax(attention_scores(attention, operands), operands[0].rank() - 1);
  return matmul(cast(weights, operands[2].dtype()), operands[2]);
}

// The kernels fold one number, so the positions of extremes take a second scan.
Value in_plain_scans(const op::Scan& scan, Value x) {
  Builder& builder = *x.builder;
  const Value best = builder.add(op::Scan{scan.combine, scan.axis}, {x});
  const Value hits = is_float(x.dtype()) ? eq(x, best) | ne(x, x) : eq(x, best);
  return builder.add(op::Scan{ScalarOp::Max, scan.axis}, {where(hits, positions(x, scan.axis), 0)});
}

// cuBLASLt cannot fuse the rounding that follows a half product, so its epilogue would be a kernel
// of its own. With the sums held in memory, that work joins the kernel that needs it instead.
std::optional<Value> with_sums_held(const std::vector<Value>& operands, const Features& features) {
  if (!is_half(operands[0].dtype())) return std::nullopt;
  const Value sums = matmul(operands[0], operands[1]);
  const Shape shape = sums.shape();
  if (numel(shape) == 0 ||
      !is_for_library({1, numel(shape) / shape.back(), shape.back(), operands[0].shape().back()},
                      operands[0].dtype(), features))
    return sums;
  return sums.builder->add(op::Layout{all_axes(sums.rank())}, {sums});
}

// An image of a few channels is copied into channels-last order anyway. Padded with zeros on the
// way, it can be loaded in whole vectors.
std::optional<Value> with_whole_pixels(const op::Conv& conv, const std::vector<Value>& operands) {
  const Shape filters = operands[1].shape();
  const int64_t lanes = kVectorBytes / size_of(operands[0].dtype()), channels = filters[2];
  if (filters[0] != 1 || channels < 2 || channels >= lanes || filters[1] < lanes)
    return std::nullopt;
  const auto padded = [&](Value x, int64_t axis) {
    Shape after(x.rank());
    after[axis] = lanes - channels;
    return pad(x, Shape(x.rank()), after, 0.0);
  };
  return operands[0].builder->add(conv, {padded(operands[0], 1), padded(operands[1], 2)});
}

// The rules test an index with `least <= index & index < extent`.
bool bounds_indices(const Graph& graph, NodeId id) {
  while (graph[id].is<op::Reshape, op::Reduce, op::Reindex>()) id = graph[id].operands[0];
  if (!graph[id].is_map(ScalarOp::And)) return false;
  const Node &above = graph[graph[id].operands[0]], &below = graph[graph[id].operands[1]];
  return above.is_map(ScalarOp::Le) && below.is_map(ScalarOp::Lt) &&
         above.operands[1] == below.operands[0] && !is_float(graph[below.operands[0]].type.dtype);
}

}  // namespace

bool may_assert_checks(const Graph& graph) {
  const auto may_be_guard = [&](const Output& output) {
    const TensorType& type = graph[output.node].type;
    return type.dtype == DType::Bool && numel(type.shape) == 1;
  };
  return std::ranges::none_of(graph.outputs, may_be_guard) &&
         std::ranges::all_of(graph.checks, [&](NodeId id) { return bounds_indices(graph, id); });
}

Graph adapt_to_gpu(Graph graph, const Features& features) {
  for (Node& node : graph.nodes) {
    auto* input = std::get_if<op::Input>(&node.op);
    if (input != nullptr && input->binding == Binding::Live) input->binding = Binding::Activation;
  }
  return rewrite(
      graph, [&](Builder&, NodeId id, const std::vector<Value>& operands) -> std::optional<Value> {
        if (const auto* sum = graph[id].as<op::BagSum>()) return expand_bags(*sum, operands);
        if (const auto* scan = graph[id].as<op::Scan>(); scan != nullptr && scan->positions)
          return in_plain_scans(*scan, operands[0]);
        if (graph[id].is<op::MatMul>()) return with_sums_held(operands, features);
        if (const auto* conv = graph[id].as<op::Conv>()) return with_whole_pixels(*conv, operands);
        const auto* attention = graph[id].as<op::Attention>();
        if (attention == nullptr || graph[id].type.dtype != DType::F64 ||
            numel(graph[id].type.shape) == 0)
          return std::nullopt;
        return in_products(*attention, operands);
      });
}

}  // namespace glow::cuda
