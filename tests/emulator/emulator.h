// A stand-in for the CUDA driver, NVRTC, cuBLASLt and cuDNN, for TORCH_GLOW_CUDA_STAND_IN.
//
// The real NVRTC compiles each kernel to machine code, and the PTX that it made on the way is
// interpreted, a warp at a time. Device memory is host memory. A launch fails on an access that is
// misaligned or outside every allocation, a race in shared memory, a barrier or a shuffle that not
// all threads reach, or a grid beyond the hardware's limits. Work runs as soon as it is queued, and
// a graph's nodes run in an order as far from that of their capture as their dependencies allow.
//
// Device 0 is like an H100. Device 1 has compute capability 8.0 and two multiprocessors, so that
// small tensors fill it. GLOW_EMULATED_DEVICE chooses the one that threads start with.
#pragma once

#include <atomic>

#include "backends/cuda/libraries/api.h"
#include "torch_glow/runtime/devices.h"

#define GLOW_EXPORT extern "C" __attribute__((visibility("default")))

namespace glow::emulator {

struct Controls {
  // What has happened so far. The Python tests read the first.
  std::atomic<int64_t> allocated_bytes, launches, early_launches, library_calls, synchronizations,
      event_waits, graphs, live_graphs, reordered_nodes, node_updates, uploads;
  // Faults to inject.
  std::atomic<bool> refuse_branches, refuse_graphs, refuse_updates, refuse_library_work;
};

// What a thread has chosen, as it would through PyTorch.
struct Selection {
  int device = 0;
  cuda::Handle stream = nullptr;
};

GLOW_EXPORT const Devices* glow_devices();
GLOW_EXPORT Controls* glow_emulator_controls();
GLOW_EXPORT Selection* glow_emulator_selection();
GLOW_EXPORT bool glow_emulator_has_nvrtc();

}  // namespace glow::emulator
