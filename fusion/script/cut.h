// Each new shape costs a group a new plan. Where only a few of its nodes see the change, such as a
// decoder's attention as its cache grows, they get small groups, and the rest keeps its plans.
#pragma once

#include "fusion/body.h"
#include "fusion/script/pass.h"

namespace glow::fusion {

// The nodes of a group's graph in pieces, or null if that would not pay. The forms are those of two
// of its translations, and `weights` are its frozen constants in the order of its sources.
std::shared_ptr<const Fallback> cut_at_changes(jit::Graph& graph, const Forms& before,
                                               const Forms& after,
                                               std::span<const jit::Value* const> weights,
                                               FuseOptions options);

}  // namespace glow::fusion
