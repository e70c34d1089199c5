#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace glow {

// What backends borrow from the program that they run in. It outlives them all.
class Host {
 public:
  using TeamTask = void (*)(void* context, int rank, int size);

  virtual ~Host() = default;

  // Runs `task` at once on each member of a team of at most `threads` threads, the caller among
  // them, and returns when all have finished. `size` is the team's real size. Tasks do not throw.
  virtual void run_team(int threads, TeamTask task, void* context) const = 0;
  // How many threads the caller may use now.
  virtual int thread_count() const = 0;
  // Uninitialised memory, aligned to 64 bytes.
  virtual std::shared_ptr<std::byte> allocate(int64_t bytes) const = 0;
};

}  // namespace glow
