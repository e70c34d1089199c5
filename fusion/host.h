#pragma once

#include "torch_glow/runtime/devices.h"
#include "torch_glow/runtime/host.h"
#include "torch_glow/runtime/settings.h"

namespace glow::fusion {

// PyTorch's OpenMP threads and CPU allocator.
const Host& torch_host();

// PyTorch's CUDA streams and caching allocator. Throws Unsupported if PyTorch has no GPU.
const Devices& torch_devices();

// The share of this thread's budget that one call gets: one device's, or with `saturate_host` that
// of all that are available.
int threads_per_call(const Settings& settings);

}  // namespace glow::fusion
