// Products through NVIDIA's libraries. Each function gives false, and writes nothing, if its
// library is missing or does not take the operands.
#pragma once

#include "backends/cuda/steps/bodies.h"
#include "backends/cuda/steps/step.h"

namespace glow::cuda {

bool write_blas_product(StepWriter& writer, const Access& left, const Access& right,
                        const Body& epilogue, bool tf32);
bool write_dnn_convolution(StepWriter& writer);

// The address of a 1 or a 0, as the libraries take the factors of a result.
inline const void* library_factor(bool one, bool is_double) {
  static constexpr std::array kSingles{0.0F, 1.0F};
  static constexpr std::array kDoubles{0.0, 1.0};
  if (is_double) return &kDoubles[one];
  return &kSingles[one];
}

}  // namespace glow::cuda
