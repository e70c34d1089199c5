// Finds the first node of a group whose result differs from PyTorch's.
#pragma once

#include "fusion/inspect/compare.h"
#include "fusion/inspect/excerpt.h"

namespace glow::fusion {

struct Culprit {
  Origin origin = kNoOrigin;
  std::string op;
  Tolerance tolerance;
  Comparison comparison;  // Of the excerpt's result.
  // It ends with that node, and starts as late as it can and still differ.
  Excerpt excerpt;
};

// Compiles and runs ever shorter stretches of the tape, and changes none of its tensors. Gives
// nothing if even the whole agrees with PyTorch.
std::optional<Culprit> narrow(Tape tape, const SharedSettings& settings);

}  // namespace glow::fusion
