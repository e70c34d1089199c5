#include "torch_glow/runtime/machine.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>

namespace glow {
namespace {

// The rest of the first line that starts with `key`, in one of the kernel's tables.
std::string field(const char* path, std::string_view key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key))
      return line.erase(0, line.find_first_not_of(" \t:", key.size()));
  }
  return {};
}

// 0 where there is none.
int64_t number(const char* path, std::string_view key = "") {
  return std::strtoll(field(path, key).c_str(), nullptr, 10);
}

}  // namespace

MachineStatus machine_status() {
  MachineStatus status{field("/proc/cpuinfo", "model name"),
                       number("/proc/meminfo", "MemAvailable") << 10,
                       number("/proc/meminfo", "MemTotal") << 10};
  if (const int64_t limit = number("/sys/fs/cgroup/memory.max"); limit > 0) {
    const int64_t used = number("/sys/fs/cgroup/memory.current") -
                         number("/sys/fs/cgroup/memory.stat", "inactive_file");
    status.total_bytes = std::min(status.total_bytes, limit);
    status.free_bytes = std::clamp<int64_t>(limit - used, 0, status.free_bytes);
  }
  return status;
}

}  // namespace glow
