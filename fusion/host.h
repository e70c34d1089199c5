#pragma once

#include "torch_glow/runtime/devices.h"
#include "torch_glow/runtime/host.h"

namespace glow::fusion {

// PyTorch's OpenMP threads and CPU allocator.
const Host& torch_host();

// PyTorch's CUDA streams and caching allocator. Throws Unsupported if PyTorch has no GPU.
const Devices& torch_devices();

// The share of this thread's budget that one call gets when `devices` calls may run at once.
int threads_per_call(int64_t devices);

}  // namespace glow::fusion
