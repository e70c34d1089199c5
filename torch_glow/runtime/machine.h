#pragma once

#include <cstdint>
#include <string>

namespace glow {

struct MachineStatus {
  std::string processor;
  // Within the limit of the container, if there is one. Files that are only cached count as free.
  int64_t free_bytes = 0, total_bytes = 0;
};

MachineStatus machine_status();

}  // namespace glow
