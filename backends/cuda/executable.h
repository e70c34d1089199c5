#pragma once

#include <set>

#include "backends/cuda/constants.h"
#include "backends/cuda/replay.h"

namespace glow::cuda {

// What a group's plans share on one device.
struct Shared {
  // A stream runs its calls in turn, so they can all have one arena.
  struct Workspace {
    std::mutex mutex;  // Held while a call is queued.
    Memory arena;
    int64_t bytes = 0;
    std::map<int64_t, Mirror> mirrors;  // By input index.
  };

  Gpu& gpu;
  const Devices& devices;
  std::mutex mutex;
  std::map<Handle, Workspace> workspaces;  // By stream.
  // The code and the constants that the caller's own graphs use, which outlive their plans.
  std::set<std::shared_ptr<const void>> captured;
};

// A program with all that its bases stand for.
struct BoundProgram {
  Program program;
  bool on_host = false;  // Where the caller's tensors are.
  std::vector<Footprint> footprints;
  // For each base: its constant if it is one, and whether it is a live weight on the host.
  std::vector<std::shared_ptr<Constant>> constants;
  std::vector<bool> mirrored;
};

std::shared_ptr<const Executable> make_executable(std::shared_ptr<Shared> shared,
                                                  BoundProgram bound);

}  // namespace glow::cuda
