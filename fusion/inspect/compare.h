// Whether one of our results is PyTorch's.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>

namespace glow::fusion {

// An element may be off by `absolute` plus `relative` times PyTorch's. By default, the one is 1e-4
// (2e-2 for half types) and the other that share of PyTorch's largest finite element. Integers must
// then be equal, and quantized codes within 1.
struct Tolerance {
  std::optional<double> relative, absolute;
  bool as_half = false;  // The defaults are those of half types, whatever the type is.
};

struct Comparison {
  bool agrees = false;
  int64_t differing = 0, elements = 0;
  // Infinite for another type or shape, and where only one of the two is a NaN.
  double largest_error = 0;
  double scale = 0;     // PyTorch's largest finite magnitude.
  std::string summary;  // "3 of 64 elements differ, by up to 0.5 where PyTorch's reach 7.1"
};

Comparison compare(const at::Tensor& ours, const at::Tensor& theirs,
                   const Tolerance& tolerance = {});

}  // namespace glow::fusion
