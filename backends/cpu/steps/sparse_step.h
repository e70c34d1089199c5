#pragma once

#include "backends/cpu/sparse_matrix.h"

namespace glow::cpu {

// An estimate for one core, without the epilogue.
int64_t sparse_cycles(const Target& target, const SparseShape& shape, int64_t nonzeros,
                      int64_t rows);

// For a matmul or a 1x1 convolution, whose second operand is not read.
std::unique_ptr<Step> make_sparse_step(const Kernel& kernel, const StepContext& context,
                                       std::shared_ptr<const SparseMatrix> weights);

}  // namespace glow::cpu
