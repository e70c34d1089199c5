#pragma once

#include <chrono>

namespace glow::cpu {

// Tells when a thread is better off without its team. Where there are more threads than cores, a
// team waits for members that have lost theirs, a whole time slice at a time.
class Crowding {
 public:
  using Clock = std::chrono::steady_clock;

  static Crowding& of_this_thread();

  bool is_crowded(Clock::time_point now) const { return now < alone_until_; }
  // For one call with a team: how long the caller waited, and the work that the others spared it.
  void record(Clock::time_point now, Clock::duration waited, Clock::duration spared);

 private:
  Clock::time_point alone_until_;
  Clock::duration lost_{};
};

}  // namespace glow::cpu
