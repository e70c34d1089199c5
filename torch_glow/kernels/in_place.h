#pragma once

#include <span>
#include <vector>

#include "torch_glow/kernels/schedule.h"
#include "torch_glow/runtime/backend.h"

namespace glow {

// Finds the updates whose output may be given its input's memory, and marks as `in_place` the
// kernels that then store where they load. Returns those outputs. There are none if a run can fail
// or start again, as that needs the inputs as they were.
std::vector<int64_t> update_in_place(Schedule& schedule, std::span<const Update> updates);

}  // namespace glow
