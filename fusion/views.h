#pragma once

#include <ATen/core/Tensor.h>

#include "torch_glow/aten/lowering.h"

namespace glow::fusion {

// What `as_strided` gives, as autograd knows it too. The view lies within the base's memory.
at::Tensor view_of(const at::Tensor& base, const aten::Result::View& view);

}  // namespace glow::fusion
