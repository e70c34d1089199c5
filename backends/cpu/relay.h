#pragma once

#include <atomic>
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
      counters_[0].value.fetch_add(1, std::memory_order_release);
    }
  }

 private:
  bool claim(int share);
  // Returns -1 when the phase is over, or a share that it has claimed meanwhile.
  int wait(int shares);

  std::span<Counter>
      counters_;  // The shares that are done, then the last phase of each one's claim.
  int rank_;
  int64_t phase_ = 0, goal_ = 0;
};

}  // namespace glow::cpu
