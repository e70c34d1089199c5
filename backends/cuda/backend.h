#pragma once

#include "torch_glow/runtime/backend.h"
#include "torch_glow/runtime/devices.h"

namespace glow::cuda {

// Throws Unsupported, which says what is missing, unless the driver finds a GPU and NVRTC is there.
void expect_libraries();

// Tensors on the host are copied to the device that is current when their graph is compiled.
std::unique_ptr<Compiler> make_compiler(const Host& host, const Devices& devices);

}  // namespace glow::cuda
