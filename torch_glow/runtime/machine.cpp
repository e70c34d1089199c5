#include "torch_glow/runtime/machine.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace glow {
namespace {

// The rest of the first line that starts with `key`, in one of the kernel's tables.
std::string field(const std::string& path, std::string_view key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key)) return line.erase(0, line.find_first_not_of(" \t:", key.size()));
  }
  return {};
}

// 0 where there is none.
int64_t number(const std::string& path, std::string_view key = "") {
  return std::strtoll(field(path, key).c_str(), nullptr, 10);
}

// One version of control groups: how the kernel lists its memory controller, and that one's files.
struct Controller {
  const char *listed, *mount, *limit, *usage, *cached;
};
constexpr std::array kControllers{
    Controller{"0::", "/sys/fs/cgroup", "/memory.max", "/memory.current", "inactive_file"},
    Controller{":memory:", "/sys/fs/cgroup/memory", "/memory.limit_in_bytes",
               "/memory.usage_in_bytes", "total_inactive_file"}};

std::filesystem::path own_group(const std::string& root, std::string_view listed) {
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    if (const size_t at = line.find(listed); at != std::string::npos)
      return line.substr(at + listed.size());
  }
  return "/";
}

}  // namespace

MachineStatus machine_status(const std::string& root) {
  MachineStatus status{field(root + "/proc/cpuinfo", "model name"),
                       number(root + "/proc/meminfo", "MemAvailable") << 10,
                       number(root + "/proc/meminfo", "MemTotal") << 10};
  for (const Controller& controller : kControllers) {
    // Every group on the way up has a say. A container may see only its own, at the top.
    for (auto group = own_group(root, controller.listed);; group = group.parent_path()) {
      const std::string folder = root + controller.mount + group.string();
      if (const int64_t limit = number(folder + controller.limit); limit > 0) {
        const int64_t used =
            number(folder + controller.usage) - number(folder + "/memory.stat", controller.cached);
        status.total_bytes = std::min(status.total_bytes, limit);
        status.free_bytes =
            std::clamp<int64_t>(limit - std::max<int64_t>(used, 0), 0, status.free_bytes);
      }
      if (!group.has_relative_path()) break;
    }
  }
  return status;
}

}  // namespace glow
