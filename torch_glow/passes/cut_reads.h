#pragma once

#include <set>
#include <span>

#include "torch_glow/ir/graph.h"
#include "torch_glow/runtime/backend.h"

namespace glow {

// Where a Concat of an input's old and new elements would be copied for the sake of a few that are
// read, those are gathered from its pieces instead. `may_be_in_place` is false if even the last
// value of all of an input is a copy. Returns the inputs that this happened to. The graph has no
// dead nodes, before or after.
std::set<int64_t> cut_reads(Graph& graph, std::span<const Update> updates, bool may_be_in_place);

}  // namespace glow
