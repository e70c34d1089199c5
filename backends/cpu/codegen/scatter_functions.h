// The loops that fold a scatter's updates into its result. Offsets and steps count elements.
#pragma once

#include <optional>

#include "backends/cpu/jit.h"
#include "torch_glow/ir/scalar_op.h"

namespace glow::cpu {

// An update is cast, and then replaces what is there or is combined with it.
struct FoldSpec {
  DType from = DType::F32, to = DType::F32;
  std::optional<ScalarOp> combine;
};

// Where a row without gaps goes, and where it comes from.
struct Move {
  int64_t to = 0, from = 0;
};

struct RowFoldArguments {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  const Move* moves = nullptr;
  int64_t count = 0, length = 0;
};

Function<RowFoldArguments> row_fold_function(Jit& jit, const FoldSpec& spec);

// One loop through updates, and how far each of its steps moves.
struct UpdateLoop {
  int64_t count = 1, to = 0, from = 0, index = 0;
};

// Each update goes a further `stride` for each unit of its index. One that is not below `extent` is
// clamped, and sets `strayed`.
struct ElementFoldArguments {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  const int64_t* indices = nullptr;
  UpdateLoop outer, inner;
  int64_t extent = 0, stride = 0;
  bool* strayed = nullptr;
};

// If `dense`, the inner loop's steps are 0, 1 and 1, and the stride is 1.
Function<ElementFoldArguments> element_fold_function(Jit& jit, const FoldSpec& spec, bool dense);

}  // namespace glow::cpu
