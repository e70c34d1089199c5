#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>

namespace glow::cpu {

// Takes a team through a series of phases, each in shares that must all be done before the next
// phase starts. A member takes the share of its own rank, so that it finds its data in its own
// cache. Unlike a barrier, this does not wait for a member that has lost its core: others take its
// share.
class Relay {
 public:
  // One for the relay and one for each share, set to zero before the team starts.
  struct alignas(64) Counter {
    std::atomic<int64_t> value = 0;
  };

  // Each member makes its own, and then runs the same phases.
  Relay(std::span<Counter> counters, int rank) : counters_(counters), rank_(rank) {}

  template <typename Work>
  void run_phase(int shares, Work work) {
    ++phase_;
    goal_ += shares;
    for (int share = rank_ < shares && claim(rank_) ? rank_ : wait(shares); share >= 0;
         share = wait(shares)) {
      work(share);
      ++shares_run_;
      counters_[0].value.fetch_add(1, std::memory_order_release);
    }
  }

  // The shares that others have run for each that this member has.
  double help_received() const {
    return static_cast<double>(goal_ - shares_run_) /
           static_cast<double>(std::max<int64_t>(shares_run_, 1));
  }
  // Counts only waits that were long enough to give up the core.
  std::chrono::steady_clock::duration waited() const { return waited_; }

 private:
  bool claim(int share);
  // Returns -1 when the phase is over, or a share that it has claimed meanwhile.
  int wait(int shares);

  std::span<Counter>
      counters_;  // The shares that are done, then the last phase of each one's claim.
  int rank_;
  int64_t phase_ = 0, goal_ = 0, shares_run_ = 0;
  std::chrono::steady_clock::duration waited_{};
};

}  // namespace glow::cpu
