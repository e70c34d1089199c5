#include "torch_glow/runtime/machine.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>

namespace glow {
namespace {

// The free and the total bytes of a machine with 600 of 1000 KB free, and these further tables.
std::pair<int64_t, int64_t> memory_with(std::map<std::string, std::string> tables) {
  namespace fs = std::filesystem;
  const fs::path root = fs::temp_directory_path() / ("glow_machine_" + std::to_string(getpid()));
  tables["proc/meminfo"] = "MemTotal:  1000 kB\nMemFree:  1 kB\nMemAvailable:  600 kB\n";
  for (const auto& [name, content] : tables) {
    fs::create_directories((root / name).parent_path());
    std::ofstream(root / name) << content;
  }
  const MachineStatus status = machine_status(root);
  fs::remove_all(root);
  return {status.free_bytes, status.total_bytes};
}

using Bytes = std::pair<int64_t, int64_t>;

TEST(Machine, HasAllItsMemoryWithoutALimit) {
  EXPECT_EQ(memory_with({}), Bytes(600 << 10, 1000 << 10));
  EXPECT_EQ(memory_with({{"proc/self/cgroup", "4:memory:/\n0::/\n"},
                         {"sys/fs/cgroup/memory.max", "max\n"},
                         {"sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"}}),
            Bytes(600 << 10, 1000 << 10));
}

TEST(Machine, KeepsWithinTheLimitOfAGroupAboveItsOwn) {
  EXPECT_EQ(memory_with({{"proc/self/cgroup", "0::/job/step\n"},
                         {"sys/fs/cgroup/job/step/memory.max", "9000\n"},
                         {"sys/fs/cgroup/job/memory.max", "5000\n"},
                         {"sys/fs/cgroup/job/memory.current", "3000\n"},
                         {"sys/fs/cgroup/job/memory.stat", "file 900\ninactive_file 500\n"}}),
            Bytes(2500, 5000));
}

TEST(Machine, KeepsWithinTheLimitOfAVersionOneContainer) {
  EXPECT_EQ(memory_with({{"proc/self/cgroup", "5:cpu:/\n4:memory:/docker/name\n"},
                         {"sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n"},
                         {"sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n"},
                         {"sys/fs/cgroup/memory/memory.stat", "total_inactive_file 500\n"}}),
            Bytes(2500, 5000));
}

}  // namespace
}  // namespace glow
