// The scalar work of one step of a Recurrence.
#pragma once

#include <vector>

#include "torch_glow/ir/graph.h"
#include "torch_glow/kernels/body_builder.h"

namespace glow {

// The next h, and then any c. Each gate has a share from the input and one from the state, and
// `last_state` is the old c if there is one, or else the old h.
std::vector<InstrId> next_states(BodyBuilder& builder, op::Cell cell,
                                 const std::vector<InstrId>& input,
                                 const std::vector<InstrId>& recurrent, InstrId last_state);

}  // namespace glow
