// PyTorch's rules for dtypes.
#pragma once

#include <vector>

#include "torch_glow/aten/tensors.h"

namespace glow::aten {

// To and from c10::ScalarType's numbers.
DType dtype_from_code(int64_t code);
int64_t code_of(DType dtype);

// Bool, I64 or F64.
DType dtype_of(Scalar value);

DType promote(DType a, DType b);
// torch.result_type: within a category, tensors with axes outrank 0-dim ones, and those numbers.
DType result_type(const std::vector<Ref>& operands, DType default_dtype);
// Whether a result may be written to a tensor of another dtype.
bool can_cast(DType from, DType to);

// The greatest finite value.
double greatest(DType dtype);
// Declines a number that the dtype cannot hold, as eager does for a Scalar argument.
Scalar checked(Scalar value, DType dtype);

// These decline unless it is so, and return the dtype.
DType expect_float(DType dtype);
DType expect_same_dtype(const std::vector<Ref>& operands);

}  // namespace glow::aten
