// The operator behind a glow::FusionGroup node.
#pragma once

#include "fusion/group.h"
#include "fusion/script/nodes.h"

namespace glow::fusion {

std::shared_ptr<Group> make_group(const jit::Node* node);

}  // namespace glow::fusion
