// Checks of what Python read while `lower` traced a model. They are nodes of the traced graph:
//   glow::guard(Tensor actual, Tensor expected) -> ()
#pragma once

#include "fusion/script/nodes.h"

namespace glow::fusion {

// The tracer drops nodes without results unless they have side effects, so it is given
// glow::traced_guard, which claims to have them. This turns those into plain guards.
void settle_guards(jit::Graph& graph);
// The way back, for a graph that PyTorch's passes will see.
void protect_guards(jit::Graph& graph);

// Has PyTorch run the graph, which it changes, and says which traced guard fails.
std::string first_failed_guard(const std::shared_ptr<jit::Graph>& graph, jit::Stack inputs);

}  // namespace glow::fusion
