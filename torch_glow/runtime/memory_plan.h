#pragma once

#include <cstdint>
#include <vector>

#include "torch_glow/kernels/schedule.h"

namespace glow {

// Where the temporary buffers lie in one arena. Two share bytes only if no kernel from the first
// use of one to its last use touches the other.
struct MemoryPlan {
  std::vector<int64_t> offsets;  // One per buffer of the schedule; each a multiple of 64.
  int64_t bytes = 0;
};

MemoryPlan plan_memory(const Schedule& schedule);

}  // namespace glow
