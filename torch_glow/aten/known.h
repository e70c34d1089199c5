#pragma once

#include <optional>

#include "torch_glow/ir/builder.h"

namespace glow::aten {

// The one element of `x`, if simple arithmetic on sizes and other constants gives it.
std::optional<Scalar> known_element(Value x);
// Likewise for the element at a row-major position.
std::optional<Scalar> known_element(Value x, int64_t position);

Scalar scalar_of(Literal literal, DType dtype);
double as_double(Scalar value);

// Builder::check, but settled at once if the condition is known. `fault` says what is wrong.
void require(Value condition, const char* fault);

}  // namespace glow::aten
