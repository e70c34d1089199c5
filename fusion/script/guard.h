// Checks of what Python read while `lower` traced a model. They are nodes of the traced graph:
//   glow::guard(Tensor actual, Tensor expected) -> ()
#pragma once

#include "fusion/script/nodes.h"

namespace glow::fusion {

// The tracer drops nodes without results unless they have side effects, so it is given
// glow::traced_guard, which claims to have them. This turns those into plain guards.
void settle_guards(jit::Graph& graph);

}  // namespace glow::fusion
