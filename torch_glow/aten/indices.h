// Index tensors, as gathers and scatters take them: of I64, and checked on every run.
#pragma once

#include <optional>
#include <vector>

#include "torch_glow/aten/tensors.h"

namespace glow::aten {

// Each index has to be in [0, extent).
Value checked_index(Ref index, int64_t extent);
// Negative indices count from the end.
Value wrapped_index(Ref index, int64_t extent);

// `base` with `updates` stored or combined at `places` along `axis`. `places` broadcasts to them.
Value scatter_along(Value base, int64_t axis, Value places, Value updates,
                    std::optional<ScalarOp> combine);

// NumPy's x[indices], in the terms of op::Gather and op::Scatter.
struct AdvancedIndex {
  Axes axes;
  std::vector<Value> operands;  // Each has the shape of what is selected.
  Strides strides;              // Eager's, for a copy of that.
};

AdvancedIndex advanced_index(Ref x, const std::vector<std::optional<Ref>>& indices);

}  // namespace glow::aten
