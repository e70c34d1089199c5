// Checks of what Python read while `lower` traced a model. They are nodes of the traced graph:
//   glow::guard(Tensor actual, Tensor expected) -> ()
#pragma once

#include <stdexcept>

#include "fusion/nodes.h"

namespace glow::fusion {

// The graph does not describe the model for these inputs.
struct GuardFailed : std::runtime_error {
  static constexpr const char* kMessage = "the model reads a value other than the traced one";
  GuardFailed() : std::runtime_error(kMessage) {}
};

// The tracer drops nodes without results unless they have side effects, so it is given
// glow::traced_guard, which claims to have them. This turns those into plain guards.
void settle_guards(jit::Graph& graph);

}  // namespace glow::fusion
