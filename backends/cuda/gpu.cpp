#include "backends/cuda/gpu.h"

#include <map>
#include <memory>

#include "torch_glow/ir/error.h"

namespace glow::cuda {
namespace {

int device_at(int index) {
  int device = 0;
  check_driver(driver().cuDeviceGet(&device, index), "find a device");
  return device;
}

}  // namespace

int gpu_count() {
  int count = 0;
  check_driver(driver().cuDeviceGetCount(&count), "count the devices");
  return count;
}

GpuStatus gpu_status(int index) {
  const int device = device_at(index);
  std::array<char, 256> model{};
  check_driver(driver().cuDeviceGetName(model.data(), model.size(), device), "name a device");
  GpuStatus status{model.data()};
  Handle context = nullptr;
  if (driver().cuDevicePrimaryCtxRetain(&context, device) != 0) return status;
  {
    const ContextScope scope(context);
    driver().cuMemGetInfo_v2(&status.free_bytes, &status.total_bytes);
  }
  driver().cuDevicePrimaryCtxRelease_v2(device);
  return status;
}

Gpu& Gpu::at(int index) {
  static std::mutex& mutex = *new std::mutex;
  static auto& known = *new std::map<int, std::unique_ptr<Gpu>>;
  const std::scoped_lock lock(mutex);
  if (const auto found = known.find(index); found != known.end()) return *found->second;

  const int device = device_at(index);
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
ContextScope::ContextScope(Handle context) {
  Handle current = nullptr;
  if (driver().cuCtxGetCurrent(&current) != 0 || current == context) return;
  if (driver().cuCtxSetCurrent(context) == 0) previous_ = current;
}

ContextScope::~ContextScope() {
  if (previous_) driver().cuCtxSetCurrent(*previous_);
}

}  // namespace glow::cuda
