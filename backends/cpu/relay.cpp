#include "backends/cpu/relay.h"

#include <thread>

namespace glow::cpu {
namespace {

// In pauses of about 20 ns. A member with a core has claimed its share long before the first.
constexpr int64_t kPausesBeforeTakingOver = 100, kPausesBeforeYielding = 2000;

void pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

bool Relay::claim(int share) {
  std::atomic<int64_t>& claimed = counters_[share + 1].value;
  int64_t last = claimed.load(std::memory_order_relaxed);
  return last < phase_ && claimed.compare_exchange_strong(last, phase_, std::memory_order_relaxed);
}

int Relay::wait(int shares) {
  for (int64_t pauses = 0; counters_[0].value.load(std::memory_order_acquire) < goal_; ++pauses) {
    for (int share = 0; pauses == kPausesBeforeTakingOver && share < shares; ++share) {
      if (claim(share)) return share;
    }
    if (pauses < kPausesBeforeYielding) {
      pause();
    } else {
      const auto start = std::chrono::steady_clock::now();
      std::this_thread::yield();
      waited_ += std::chrono::steady_clock::now() - start;
    }
  }
  return -1;
}

}  // namespace glow::cpu
