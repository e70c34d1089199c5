#pragma once

#include <vector>

#include "torch_glow/ir/builder.h"

namespace glow::cuda {

// A BagSum in gathers, maps and a fold.
Value expand_bags(const op::BagSum& sum, const std::vector<Value>& operands);

}  // namespace glow::cuda
