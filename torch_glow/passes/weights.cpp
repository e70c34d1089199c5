#include "torch_glow/passes/weights.h"

#include <algorithm>

namespace glow {

std::vector<Binding> node_bindings(const Graph& graph) {
  std::vector<Binding> bindings;
  for (const Node& node : graph.nodes) {
    const auto* input = node.as<op::Input>();
    Binding binding = input != nullptr ? input->binding : Binding::Frozen;
    for (NodeId operand : node.operands) binding = std::min(binding, bindings[operand]);
    bindings.push_back(binding);
  }
  return bindings;
}

}  // namespace glow
