// Turns kernels' text into loaded code, through the process's cache, the disk's, and NVRTC.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "backends/cuda/codegen/source.h"
#include "backends/cuda/gpu.h"
#include "torch_glow/runtime/host.h"

namespace glow::cuda {

struct Function {
  Handle handle = nullptr;
  int dynamic_bytes = 0;  // These two are as in KernelText.
  bool prefers_shared = false;
  std::shared_ptr<void> module;
};

// Gathers the kernels of one plan. Equal ones are compiled once.
class Jit {
 public:
  explicit Jit(const Gpu& gpu) : gpu_(gpu) {}

  // The function can be launched after `compile`.
  std::shared_ptr<const Function> request(const KernelText& kernel);
  void compile(const Host& host);

 private:
  const Gpu& gpu_;
  std::map<std::string, std::shared_ptr<Function>> pending_;
};

}  // namespace glow::cuda
