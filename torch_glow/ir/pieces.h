// Views of values that writes have pieced together. They are made from the pieces, so that the
// whole need not be stored for them.
#pragma once

#include <functional>

#include "torch_glow/ir/builder.h"

namespace glow {

// The one view that `outer` of `inner` amounts to.
op::Reindex compose(const op::Reindex& outer, const op::Reindex& inner);

// A view that lies within one operand of a Concat is taken of that. One that spans several becomes
// a Concat of views, which is a copy of its elements, if `may_cut` says so of the original.
Value view_of_pieces(op::Reindex view, Value whole,
                     const std::function<bool(Value)>& may_cut = nullptr);

}  // namespace glow
