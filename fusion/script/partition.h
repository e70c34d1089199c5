// Divides a block into as few groups as its dependencies allow.
#pragma once

#include <vector>

#include "fusion/script/roles.h"

namespace glow::fusion {

// The members of a group in their original order, or else one node that stays in the block.
struct Step {
  std::vector<jit::Node*> nodes;
  bool is_group = false;
};

// Every node of the block, in a valid order. Members that fit in no group lose that role. Only
// tensors leave a group.
std::vector<Step> partition(jit::Block* block, Roles& roles, const Effects& effects,
                            const FuseOptions& options);

}  // namespace glow::fusion
