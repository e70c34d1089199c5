#pragma once

#include <cstdint>
#include <functional>

namespace glow {

// What a compilation may need. The deepest kernels take under a third of it.
inline constexpr int64_t kCompilerStackBytes = 4 << 20;

// Calls `action` on this thread, with a new stack if less than `bytes` is left of the thread's own.
void with_stack(int64_t bytes, const std::function<void()>& action);

}  // namespace glow
