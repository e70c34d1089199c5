#include "backends/cpu/crowding.h"

#include <algorithm>

namespace glow::cpu {
namespace {

using namespace std::chrono_literals;
using Duration = Crowding::Clock::duration;

// One call counts for at most a time slice, so that a single hiccup decides nothing.
constexpr Duration kMostPerCall = 5ms, kMostLost = 4 * kMostPerCall;
// The team is tried again after this long, which costs a few percent while the cores stay crowded.
constexpr Duration kTimeAlone = 400ms;

}  // namespace

Crowding& Crowding::of_this_thread() {
  thread_local Crowding crowding;
  return crowding;
}

void Crowding::record(Clock::time_point now, Duration waited, Duration spared) {
  lost_ = std::max(lost_ + std::min(waited - spared, kMostPerCall), Duration{});
  if (lost_ < kMostLost) return;
  alone_until_ = now + kTimeAlone;
  lost_ = kMostLost / 2;
}

}  // namespace glow::cpu
