#include "backends/cuda/gpu.h"

#include <map>
#include <memory>

#include "torch_glow/ir/error.h"

namespace glow::cuda {

Gpu& Gpu::at(int index) {
  static std::mutex& mutex = *new std::mutex;
  static auto& known = *new std::map<int, std::unique_ptr<Gpu>>;
  const std::scoped_lock lock(mutex);
  if (const auto found = known.find(index); found != known.end()) return *found->second;

  int device = 0;
  check_driver(driver().cuDeviceGet(&device, index), "find a device");
  const auto attribute = [&](int which) {
    int value = 0;
    check_driver(driver().cuDeviceGetAttribute(&value, which, device), "ask about a device");
    return value;
  };
  auto gpu = std::make_unique<Gpu>();
  gpu->index = index;
  gpu->architecture = 10 * attribute(kCapabilityMajor) + attribute(kCapabilityMinor);
  gpu->multiprocessors = attribute(kMultiprocessorCount);
  decline_unless(gpu->architecture >= 80, "GPU ", index, " has compute capability ",
                 gpu->architecture / 10, '.', gpu->architecture % 10, ", and 8.0 is needed");
  check_driver(driver().cuDevicePrimaryCtxRetain(&gpu->context, device), "open a device");
  return *known.emplace(index, std::move(gpu)).first->second;
}

// A thread that had no context is left with none: its context is also PyTorch's current device.
ContextScope::ContextScope(const Gpu& gpu) {
  Handle current = nullptr;
  if (driver().cuCtxGetCurrent(&current) != 0 || current == gpu.context) return;
  if (driver().cuCtxSetCurrent(gpu.context) == 0) previous_ = current;
}

ContextScope::~ContextScope() {
  if (previous_) driver().cuCtxSetCurrent(*previous_);
}

}  // namespace glow::cuda
