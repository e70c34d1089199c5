#pragma once

#include <cstdint>
#include <functional>

namespace glow {

// Half of what a thread usually has. A long kernel was seen to overflow 128 KB.
inline constexpr int64_t kCompilerStackBytes = 4 << 20;

// Calls `action` on this thread, with a new stack if less than `bytes` is left of the thread's own.
void with_stack(int64_t bytes, const std::function<void()>& action);

}  // namespace glow
