#include "quantization/convert_to_fp16.h"

#include <algorithm>
#include <map>

#include "torch_glow/ir/numbers.h"
#include "torch_glow/ir/rewrite.h"

namespace glow {
namespace {

// What a value is computed from. Each kind overrides those before it.
enum class Origin : uint8_t { Constants, Weights, Activations };

class Conversion {
 public:
  explicit Conversion(bool clip) : clip_(clip) {}

  std::optional<Value> convert(Builder& builder, const Node& node, std::vector<Value> operands) {
    if (node.is<op::MatMul, op::Conv, op::Attention>()) {
      constexpr size_t kBeforeMask = 3;
      for (size_t i = 0; i < std::min(operands.size(), kBeforeMask); ++i) {
        if (operands[i].dtype() == DType::F32) operands[i] = narrow(operands[i]);
      }
      return builder.add(node.op, operands);
    }
    if (node.is<op::BagSum>() && operands[0].dtype() == DType::F32 &&
        origin(operands[0]) == Origin::Weights) {
      operands[0] = narrow(operands[0]);
      return builder.add(node.op, operands);
    }
    if (node.is<op::Gather>() && node.type.dtype == DType::F32 &&
        origin(operands[0]) == Origin::Weights) {
      operands[0] = narrow(operands[0]);
      const Value rows = builder.add(node.op, operands);
      const Value widened = cast(rows, DType::F32);
      narrowed_[widened.id] = rows;
      return widened;
    }
    return std::nullopt;
  }

 private:
  // A weight is cast before its views, so that one F16 copy of its own size serves them all.
  Value narrow(Value x) {
    if (const auto known = narrowed_.find(x.id); known != narrowed_.end()) return known->second;
    if (x.node().is_view() && origin(x) == Origin::Weights) {
      const Value source = narrow(x.operand(0));
      return narrowed_[x.id] = x.builder->add(x.node().op, {source});
    }

    const Value bounded = clip_ ? minimum(maximum(x, -kGreatestF16), kGreatestF16) : x;
    return narrowed_[x.id] = cast(bounded, DType::F16);
  }

  Origin origin(Value x) {
    while (std::ssize(origins_) <= x.id) {
      const Node& node = x.builder->graph().nodes[origins_.size()];
      Origin origin = Origin::Constants;
      if (const auto* input = node.as<op::Input>()) {
        origin = input->binding == Binding::Activation ? Origin::Activations : Origin::Weights;
      }
      for (NodeId operand : node.operands) origin = std::max(origin, origins_[operand]);
      origins_.push_back(origin);
    }
    return origins_[x.id];
  }

  bool clip_;
  // Both are indexed by the nodes of the new graph.
  std::vector<Origin> origins_;
  std::map<NodeId, Value> narrowed_;
};

}  // namespace

Graph convert_to_fp16(const Graph& graph, bool clip) {
  Conversion conversion(clip);
  return rewrite(graph, [&](Builder& builder, NodeId id, const std::vector<Value>& operands) {
    return conversion.convert(builder, graph[id], operands);
  });
}

}  // namespace glow
