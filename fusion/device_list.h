// The devices that settings name. Nothing here needs PyTorch's headers.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "torch_glow/runtime/settings.h"

namespace glow::fusion {

struct DeviceInfo {
  std::string type;  // "cpu" or "cuda".
  int64_t index = 0;
  std::string model;
  int64_t free_memory = 0, total_memory = 0;  // In bytes. The CPU's devices share theirs.
};

// Rewrites `available_devices` from what people type ("1", "-1", "cuda:1", "0, 1", "all") to names
// such as "cuda:1", "cuda" and "cpu", or to "all" alone. A bare index is a GPU's if the backend can
// use one. Throws std::invalid_argument for a device that is not there, or for more GPUs than are
// available.
void settle_devices(Settings& settings);

// The indices of the available devices of one type, in settings that have been settled. Nothing if
// they set no limit.
std::optional<std::vector<int>> listed_devices(const Settings& settings, std::string_view type);

// How many of the CPU's devices are listed, or else how many there are. Every call may ask, so it
// reads no index and allocates nothing.
int64_t available_cpu_devices(const Settings& settings);

// Those of the type that a bare index means, unless only the other type is listed.
std::vector<int> available_indices(const Settings& settings);

// The CPU's devices, then the GPUs, whether or not they are listed.
std::vector<DeviceInfo> list_devices(const Settings& settings);

}  // namespace glow::fusion
