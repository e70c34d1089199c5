// The operator behind a glow::FusionGroup node.
#pragma once

#include "fusion/group.h"
#include "fusion/script/nodes.h"

namespace glow::fusion {

// `uses` is as in Body.
std::shared_ptr<Group> make_group(const jit::Node* node, int64_t uses = 1);

}  // namespace glow::fusion
