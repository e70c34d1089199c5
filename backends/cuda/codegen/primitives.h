#pragma once

#include <array>
#include <string>

#include "torch_glow/ir/scalar_op.h"
#include "torch_glow/ir/types.h"

namespace glow::cuda {

// A primitive as an expression of type `to`. `from` is the type of its last operand.
std::string primitive(ScalarOp op, DType from, DType to,
                      const std::array<std::string, 3>& operands);

inline std::string combined(ScalarOp op, DType dtype, std::string a, std::string b) {
  return primitive(op, dtype, dtype, {std::move(a), std::move(b)});
}

inline std::string converted(std::string x, DType from, DType to) {
  return primitive(ScalarOp::Cast, from, to, {std::move(x)});
}

}  // namespace glow::cuda
