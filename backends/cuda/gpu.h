#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>

#include "backends/cuda/libraries/loader.h"

namespace glow::cuda {

// Those that CUDA_VISIBLE_DEVICES leaves.
int gpu_count();

struct GpuStatus {
  std::string model;
  size_t free_bytes = 0, total_bytes = 0;
};

// Of any GPU, even one that is too old to use. It leaves no context behind. The sizes are 0 if the
// GPU cannot be opened, as when it is full or another process has it to itself.
GpuStatus gpu_status(int index);

// One device, for the life of the process.
struct Gpu {
  // Throws Unsupported for a device that the generated code cannot run on.
  static Gpu& at(int index);

  int index = 0;
  int architecture = 0;  // 90 for compute capability 9.0.
  int multiprocessors = 0;
  Handle context = nullptr;            // The primary one, which PyTorch uses too.
  std::atomic<int> running_calls = 0;  // On CPU tensors.

  // The libraries' handles are made on first use. They hold state, and so do their descriptors.
  std::mutex library_mutex;
  Handle blas = nullptr, dnn = nullptr;

  // The stream on which graphs are recorded, made on first use.
  std::mutex capture_mutex;
  Handle capture_stream = nullptr;
};

// Makes a device's context the calling thread's. Destructors use it too, so it leaves a failure for
// the next call of the driver to report.
class ContextScope {
 public:
  explicit ContextScope(Handle context);
  explicit ContextScope(const Gpu& gpu) : ContextScope(gpu.context) {}
  ContextScope(const ContextScope&) = delete;
  ~ContextScope();

 private:
  std::optional<Handle> previous_;
};

// Lets this thread load code and set libraries up while it, or another, is capturing a graph.
class SetupScope {
 public:
  SetupScope() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  SetupScope(const SetupScope&) = delete;
  ~SetupScope() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  int mode_ = kRelaxedCapture;
};

}  // namespace glow::cuda
