// Whether writing to some of a call's tensors may change what it reads.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace glow::fusion {

// False if each axis steps over all that the axes with smaller strides cover.
bool may_overlap_itself(const at::Tensor& tensor);

// Whether the bytes that one of the `written` tensors spans meet those of any other. The tensors
// are strided, and null stands for an argument that is no tensor.
bool may_overlap_another(std::span<const at::Tensor* const> tensors,
                         std::span<const size_t> written);

}  // namespace glow::fusion
