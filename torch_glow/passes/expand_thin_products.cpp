#include "torch_glow/ir/rewrite.h"
#include "torch_glow/passes/passes.h"
#include "torch_glow/passes/weights.h"

namespace glow {
namespace {

Value with_new_axis(Value x, int64_t axis) {
  Shape shape = x.shape();
  shape.insert(shape.begin() + axis, 1);
  return reshape(x, shape);
}

}  // namespace

Graph expand_thin_products(const Graph& graph, const PassOptions&) {
  const std::vector<Binding> bindings = node_bindings(graph);
  return rewrite(
      graph, [&](Builder&, NodeId id, const std::vector<Value>& operands) -> std::optional<Value> {
        const Node& node = graph[id];
        if (!node.is<op::MatMul>()) return std::nullopt;
        const int64_t rank = node.type.rank();
        const int64_t rows = node.type.shape[rank - 2], columns = node.type.shape[rank - 1];
        // Packing an operand, or hashing a live one, reads it once more than the product does.
        const bool read_once = rows == 1 && bindings[node.operands[1]] != Binding::Frozen;
        if (columns > 1 && !read_once) return std::nullopt;

        const Value a = with_new_axis(cast(operands[0], node.type.dtype), rank);
        const Value b = with_new_axis(cast(operands[1], node.type.dtype), rank - 2);
        return reshape(reduce(ScalarOp::Add, a * b, {rank - 1}), node.type.shape);
      });
}

}  // namespace glow
