// Keeps the memory of large outputs from one call to the next. The C library gives such blocks back
// to the system, and fetching their pages again takes longer than most kernels that fill them.
#pragma once

#include <ATen/core/Tensor.h>

#include "torch_glow/ir/types.h"

namespace glow::fusion {

// All groups share one pool. It holds no more idle memory than their allowances add up to.
class OutputAllowance {
 public:
  explicit OutputAllowance(int64_t calls) : calls_(calls) {}
  OutputAllowance(const OutputAllowance&) = delete;
  OutputAllowance& operator=(const OutputAllowance&) = delete;
  ~OutputAllowance();

  // Raises it to what outputs of these sizes take in all the calls, unless it is more.
  void cover(const std::vector<int64_t>& output_bytes);

 private:
  int64_t calls_, bytes_ = 0;
};

// An ordinary CPU tensor with unset elements. The strides leave no gaps.
at::Tensor empty_output(const Shape& shape, const Strides& strides, at::ScalarType type);

}  // namespace glow::fusion
