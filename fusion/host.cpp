#include "fusion/host.h"

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <omp.h>
#include <pthread.h>

#include <algorithm>

#include "fusion/device_list.h"

namespace glow::fusion {
namespace {

// OpenMP's workers do not survive a fork, and a child that waits for them waits forever. So they
// are dismissed before it, and each process starts new ones when it needs them.
[[maybe_unused]] const int fork_handler =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);

// The threads that this thread's current call may use.
thread_local int call_budget = 1;

int take_budget(int64_t devices, int64_t out_of) {
  if (omp_in_parallel()) return 1;
  call_budget = static_cast<int>(std::max<int64_t>(1, at::get_num_threads() * devices / out_of));
  return call_budget;
}

class TorchHost final : public Host {
 public:
  void run_team(int threads, TeamTask task, void* context) const override {
    if (threads <= 1) return task(context, 0, 1);
    // libgomp ends the workers that a smaller region leaves out, and must then start them again.
#pragma omp parallel num_threads(std::max(threads, call_budget))
    {
      const int size = std::min(threads, omp_get_num_threads());
      if (omp_get_thread_num() < size) task(context, omp_get_thread_num(), size);
    }
  }

  int thread_count() const override { return take_budget(1, 1); }

  std::shared_ptr<std::byte> allocate(int64_t bytes) const override {
    auto block = std::make_shared<c10::DataPtr>(c10::GetCPUAllocator()->allocate(bytes));
    return {block, static_cast<std::byte*>(block->get())};
  }
};

}  // namespace

const Host& torch_host() {
  static const Host& host = *new TorchHost;
  return host;
}

int threads_per_call(const Settings& settings) {
  return take_budget(settings.saturate_host ? available_cpu_devices(settings) : 1,
                     settings.num_devices);
}

}  // namespace glow::fusion
