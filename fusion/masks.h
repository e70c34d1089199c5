#pragma once

#include <ATen/core/Tensor.h>

namespace glow::fusion {

// Does what `mask.bernoulli_(share)` does, to the tensor and to PyTorch's generator. Where PyTorch
// steps its Mersenne Twister one number at a time, this steps it a vector at a time.
void draw_mask(const at::Tensor& mask, double share);

}  // namespace glow::fusion
