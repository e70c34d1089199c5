// Finds the products whose frozen weights are pruned enough for the sparse step to be faster.
#pragma once

#include <vector>

#include "backends/cpu/sparse_matrix.h"
#include "torch_glow/passes/fold_constants.h"
#include "torch_glow/runtime/backend.h"

namespace glow::cpu {

// The sparse weights of all the plans of a group, each packed once. One thread plans at a time.
class SparseStore {
 public:
  // Takes the dense forms of those weights out of `folded`. Without `frozen`, it finds only what
  // another plan holds.
  SparseOperands take(const Host& host, const Target& target, FrozenInputs frozen, Folded& folded);

 private:
  struct Known {
    Graph graph;  // Of the dense form.
    int64_t nonzeros = 0;
    std::weak_ptr<const SparseMatrix> matrix;
    bool was_used = false;
  };

  std::vector<Known> known_;
};

}  // namespace glow::cpu
