// The device that a call's tensors are on. All of this goes through PyTorch's interfaces for any
// device, so the module links against none of its CUDA libraries.
#pragma once

#include "fusion/operands.h"
#include "torch_glow/runtime/backend.h"
#include "torch_glow/runtime/settings.h"

namespace glow::fusion {

// Gives the operands the device of the frozen ones too, and adds to their key all that
// `placement_of` reads. Returns why no backend can take them there, or null.
const char* settle_device(Operands& operands, const Operands& frozen, const Settings& settings);

Placement placement_of(const Operands& operands);

at::Tensor empty_on_device(int device, c10::IntArrayRef shape, c10::IntArrayRef strides,
                           at::ScalarType type);

}  // namespace glow::fusion
