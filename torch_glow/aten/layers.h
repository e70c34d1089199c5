// Pieces of neural-network layers that several families of rules share.
#pragma once

#include <optional>

#include "torch_glow/aten/rules.h"

namespace glow::aten {

// In the compute type.
std::optional<Value> computed(const std::optional<Ref>& x);
// A vector of `count` elements, in the compute type.
std::optional<Value> channel_vector(const std::optional<Ref>& x, int64_t count);

// The last axes of the call's `input`, whose extents are its `normalized_shape` and the shape of
// any `weight` and `bias`.
Axes normalized_axes(const Site& call);
// A norm's operand's dtype. Its parameters share it, or are all F32 beside a half operand.
DType layer_dtype(Ref x, const std::vector<Ref>& parameters);
// For the first argument, with all other tensors as its parameters.
DType layer_dtype(const Site& call);
// Applies the call's optional weight and bias along axis 1.
Value channel_affine(const Site& call, Value x);
// The mean and the biased variance, with the axes kept. On a CPU those of F32 are in F64, as
// eager's are, so that no sum or square overflows or vanishes.
struct Moments {
  Value mean, variance;
};
Moments moments(const Site& call, Value x, const Axes& axes);
// None in the place of each that the call's `output_mask` leaves out.
Returns wanted_gradients(const Site& call, std::initializer_list<Ref> gradients);

// torch.matmul of operands of one dtype, answered in its compute type.
Value product(Value a, Value b);
// x weight^T + bias, in the compute type.
Value linear(Value x, Ref weight, const std::optional<Ref>& bias);
// Whether the call asks for GELU's approximation by tanh.
bool approximates_gelu(const Site& call);

}  // namespace glow::aten
