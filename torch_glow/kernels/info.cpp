#include "torch_glow/kernels/info.h"

#include <algorithm>

#include "torch_glow/kernels/grouping.h"
#include "torch_glow/kernels/winograd.h"

namespace glow {
namespace {

template <typename T>
void make_set(std::vector<T>& items) {
  std::ranges::sort(items);
  items.erase(std::ranges::unique(items).begin(), items.end());
}

template <typename T>
void unite(std::vector<T>& items, const std::vector<T>& more) {
  items.insert(items.end(), more.begin(), more.end());
  make_set(items);
}

std::string crossed(const Shape& extents) {
  std::string all;
  for (const int64_t extent : extents) all += (all.empty() ? "" : "x") + std::to_string(extent);
  return all;
}

Shape window_of(const op::Conv& conv, const Shape& weights) {
  if (!conv.tile.empty()) return {kWinogradWindow, kWinogradWindow};
  return {weights.begin() + 3, weights.end()};
}

std::string manner_of(const op::Conv& conv, const Shape& window) {
  std::string words = crossed(window);
  const auto is_long = [](int64_t stride) { return stride > 1; };
  if (std::ranges::any_of(conv.stride, is_long)) {
    const bool is_even = std::ranges::count(conv.stride, conv.stride[0]) == std::ssize(conv.stride);
    words += " stride " + crossed(is_even ? Shape{conv.stride[0]} : conv.stride);
  }
  return conv.tile.empty() ? words : words + " Winograd";
}

std::string method_of(const Graph& graph, const Node& node) {
  const auto type = [&](size_t operand) -> const TensorType& {
    return graph[node.operands[operand]].type;
  };
  const std::string prefix = is_integer_product(node) ? "int8 " : "";
  return std::visit(Overloaded{[&](const op::MatMul&) {
                                 const Shape& right = type(1).shape;
                                 return prefix + "matmul " +
                                        crossed({right.end() - 2, right.end()});
                               },
                               [&](const op::Conv& conv) {
                                 const Shape& weights = type(1).shape;
                                 return prefix + (weights[0] > 1 ? "grouped conv " : "conv ") +
                                        manner_of(conv, window_of(conv, weights));
                               },
                               [](const op::WeightGradient& op) {
                                 return "weight gradient " + manner_of(op.conv, op.window);
                               },
                               [](const op::Attention& op) -> std::string {
                                 return op.causal ? "causal attention" : "attention";
                               },
                               [](const op::Recurrence&) -> std::string { return "recurrence"; },
                               [](const op::Scan&) -> std::string { return "scan"; },
                               [](const op::ArgSort&) -> std::string { return "sort"; },
                               [](const op::BagSum&) -> std::string { return "bag sum"; },
                               [](const op::Scatter&) -> std::string { return "scatter"; },
                               [](const op::Reduce&) -> std::string { return "reduction"; },
                               [](const op::Gather&) -> std::string { return "gather"; },
                               [](const op::Map&) -> std::string { return "pointwise"; },
                               [](const op::Fill&) -> std::string { return "fill"; },
                               [](const auto&) -> std::string { return "copy"; }},
                    node.op);
}

// How much a node says about the kernel that computes it.
int prominence(const Node& node) {
  if (is_anchor(node)) return 6;
  if (node.is<op::Reduce>()) return 5;
  if (node.is<op::Gather>()) return 4;
  if (node.is<op::Map>()) return 3;
  if (node.is<op::Pad, op::Concat, op::Iota>()) return 2;
  return node.is<op::Fill>() ? 0 : 1;
}

}  // namespace

void KernelInfo::absorb(const KernelInfo& other) {
  unite(origins, other.origins);
  unite(reads, other.reads);
  unite(writes, other.writes);
  operations += other.operations;
  bytes += other.bytes;
  estimated_cycles += other.estimated_cycles;
  reads_input |= other.reads_input;
  writes_output |= other.writes_output;
}

int64_t operation_count(const Graph& graph, NodeId id, int64_t points) {
  const Node& node = graph[id];
  const auto shape = [&](size_t operand) -> const Shape& {
    return graph[node.operands[operand]].type.shape;
  };
  const int64_t results = numel(node.type.shape);
  if (results == 0) return 0;
  return std::visit(
      Overloaded{
          [&](const op::Map& map) {
            if (map.op == ScalarOp::Cast || map.op == ScalarOp::Bitcast) return int64_t{0};
            return std::min(results, points) * (map.op == ScalarOp::MulAdd ? 2 : 1);
          },
          [&](const op::Reduce&) { return numel(shape(0)); },
          [&](const op::Scan&) { return results; },
          [&](const op::Scatter& scatter) { return scatter.combine ? numel(shape(1)) : 0; },
          [&](const op::BagSum&) { return 2 * shape(1)[0] * node.type.shape.back(); },
          [&](const op::MatMul&) { return 2 * results * shape(0).back(); },
          [&](const op::Conv& conv) {
            return 2 * results * shape(1)[2] * numel(window_of(conv, shape(1)));
          },
          [&](const op::WeightGradient&) { return 2 * results * (numel(shape(1)) / shape(1)[1]); },
          [&](const op::Attention&) {
            const int64_t width = shape(2).back(), keys = shape(2).end()[-2];
            return 2 * (results / width) * keys * (shape(0).back() + width);
          },
          [&](const op::Recurrence&) { return 2 * numel(shape(0)) * shape(1).back(); },
          [](const auto&) { return int64_t{0}; }},
      node.op);
}

int64_t elements_read(const Graph& graph, const Node& node, NodeId operand) {
  const Shape& shape = graph[operand].type.shape;
  const bool is_source = operand == node.operands[0];
  if (is_source && node.is<op::BagSum>()) return graph[node.operands[1]].type.shape[0] * shape[1];
  return numel(is_source && node.is<op::Gather>() ? node.type.shape : shape);
}

KernelInfo describe_work(const Graph& graph, std::span<const NodeId> nodes, NodeId root,
                         int64_t points) {
  KernelInfo info{.result = graph[root].type};
  NodeId main = root;
  for (const NodeId id : nodes) {
    info.operations += operation_count(graph, id, points);
    if (prominence(graph[id]) > prominence(graph[main])) main = id;
    // Views are free, and equal fills have been merged.
    if (prominence(graph[id]) > 1) info.origins.push_back(graph[id].origin);
  }
  info.method = method_of(graph, graph[main]);
  while (graph[main].origin == kNoOrigin && !graph[main].operands.empty())
    main = graph[main].operands[0];
  info.origins.push_back(info.main = graph[main].origin);
  std::erase(info.origins, kNoOrigin);
  make_set(info.origins);
  return info;
}

}  // namespace glow
