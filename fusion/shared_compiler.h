// Lets the captures of one lowered model pack its weights once between them.
#pragma once

#include "fusion/operands.h"
#include "torch_glow/runtime/backend.h"
#include "torch_glow/runtime/settings.h"

namespace glow::fusion {

// One compiler for all the groups whose first inputs are these same frozen tensors, in this order.
// Any number of threads may use it. Without weights, it is a new one.
std::shared_ptr<Compiler> shared_compiler(const Settings& settings,
                                          std::span<const at::Tensor* const> weights);

}  // namespace glow::fusion
