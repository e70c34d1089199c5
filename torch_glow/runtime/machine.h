#pragma once

#include <cstdint>
#include <string>

namespace glow {

struct MachineStatus {
  std::string processor;
  // Within the limits of the process's control groups. Files that are only cached count as free.
  int64_t free_bytes = 0, total_bytes = 0;
};

// From the kernel's tables, in `proc` and `sys` under `root`.
MachineStatus machine_status(const std::string& root = "");

}  // namespace glow
