#include "torch_glow/runtime/tasks.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <vector>

#include "torch_glow/runtime/interrupts.h"

namespace glow {
namespace {

struct Work {
  struct alignas(64) Stretch {
    std::atomic<size_t> taken = 0;
  };

  void run_member(size_t rank) {
    const size_t members = stretches.size();
    for (size_t turn = 0; turn < members; ++turn) {
      const size_t owner = (rank + turn) % members;
      const size_t begin = count * owner / members, end = count * (owner + 1) / members;
      std::atomic<size_t>& taken = stretches[owner].taken;
      while (begin + taken < end && !failed) {
        if (const size_t number = begin + taken++; number < end) run_task(number);
      }
    }
  }

  void run_task(size_t number) {
    try {
      poll_interrupts();
      task(number);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }

  const std::function<void(size_t)>& task;
  size_t count;
  std::vector<Stretch> stretches;
  std::atomic<bool> failed = false;
  std::exception_ptr error;
};

}  // namespace

void run_tasks(const Host& host, int threads, size_t count,
               const std::function<void(size_t)>& task) {
  const size_t members = std::min<size_t>(threads, count);
  if (members <= 1) {
    for (size_t number = 0; number < count; ++number) {
      poll_interrupts();
      task(number);
    }
    return;
  }
  Work work{task, count, std::vector<Work::Stretch>(members)};
  host.run_team(
      static_cast<int>(members),
      [](void* context, int rank, int) { static_cast<Work*>(context)->run_member(rank); }, &work);
  if (work.error) std::rethrow_exception(work.error);
}

}  // namespace glow
