#pragma once

#include <span>
#include <vector>

#include "torch_glow/kernels/schedule.h"
#include "torch_glow/runtime/backend.h"

namespace glow {

// Whether a kernel only stores what it loads, from its first slot to its second.
bool is_plain_copy(const Kernel& kernel);

// Finds the updates whose output may be given its input's memory, and returns those outputs. Marks
// as `in_place` the kernels that then store where they load: a single loop, a Scatter, or a plain
// copy, which has nothing left to do.
// A run that fails needs the inputs as they were. So the checks are computed before any of these
// outputs changes, and a backend runs no kernel that touches one if a check has failed.
std::vector<int64_t> update_in_place(Schedule& schedule, std::span<const Update> updates);

}  // namespace glow
