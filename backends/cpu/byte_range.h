#pragma once

#include "torch_glow/ir/graph.h"

namespace glow::cpu {

struct ByteRange {
  int64_t first = 0, bytes = 0;
};

// The memory over which an input's elements are spread, from the address of its first.
inline ByteRange byte_range(const op::Input& input) {
  if (numel(input.type.shape) == 0) return {};
  int64_t low = 0, high = 0;
  for (size_t axis = 0; axis < input.strides.size(); ++axis)
    (input.strides[axis] < 0 ? low : high) += input.strides[axis] * (input.type.shape[axis] - 1);
  const int64_t size = size_of(input.type.dtype);
  return {low * size, (high - low + 1) * size};
}

}  // namespace glow::cpu
