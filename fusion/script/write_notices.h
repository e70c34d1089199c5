#pragma once

#include <memory>

#include "fusion/script/nodes.h"

namespace glow::fusion {

// The graph, or a copy in which the thread's Journal hears of each write that PyTorch makes.
std::shared_ptr<jit::Graph> with_write_notices(const std::shared_ptr<jit::Graph>& graph);

}  // namespace glow::fusion
