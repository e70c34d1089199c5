#pragma once

#include "torch_glow/runtime/backend.h"
#include "torch_glow/runtime/devices.h"

namespace glow::cuda {

// For tensors that are on this GPU, or are copied to it from the host.
std::unique_ptr<Compiler> make_gpu_compiler(const Host& host, const Devices& devices, int gpu);

}  // namespace glow::cuda
