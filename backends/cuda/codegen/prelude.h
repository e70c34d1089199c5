#pragma once

#include <string>

#include "torch_glow/ir/types.h"

namespace glow::cuda {

inline constexpr const char* kKernelName = "glow_kernel";

// The prelude's function that adds a product of fragments to its sums, rounding floats to TF32.
std::string_view tensor_product(DType dtype);

// A kernel's definition as a unit that NVRTC compiles with no header.
std::string with_prelude(const std::string& definition);

}  // namespace glow::cuda
