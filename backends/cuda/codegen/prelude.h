#pragma once

#include <string>

namespace glow::cuda {

inline constexpr const char* kKernelName = "glow_kernel";

// A kernel's definition as a unit that NVRTC compiles with no header.
std::string with_prelude(const std::string& definition);

}  // namespace glow::cuda
