#pragma once

#include <cstddef>
#include <functional>

#include "torch_glow/runtime/host.h"

namespace glow {

// Calls `task` with each number below `count`, on a team of at most `threads`. A member starts on a
// stretch of its own, so that two seldom write to one fresh page, and then helps the others. After
// an exception or an interrupt no more tasks start, and it is thrown again.
void run_tasks(const Host& host, int threads, size_t count,
               const std::function<void(size_t)>& task);

}  // namespace glow
