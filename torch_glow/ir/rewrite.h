#pragma once

#include <functional>
#include <optional>

#include "torch_glow/ir/builder.h"

namespace glow {

// Gives a node's replacement, of the same type, from its operands' replacements; or nothing, to
// keep the node.
using Rewriter =
    std::function<std::optional<Value>(Builder&, NodeId, const std::vector<Value>& operands)>;

// Copies a graph in order, offering each node to `rewriter`.
Graph rewrite(const Graph& graph, const Rewriter& rewriter);

}  // namespace glow
