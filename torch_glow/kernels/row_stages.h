// Orders the work on one row of a body with reductions: a pass through the inner loops for each
// reduction that has to wait for another, and one for the stores that wait for them all.
#pragma once

#include <vector>

#include "torch_glow/kernels/body.h"

namespace glow {

struct RowStage {
  std::vector<InstrId> reductions;
  std::vector<const Store*> stores;
};

// A value of every element that one stage computes and later ones read back.
struct KeptValue {
  InstrId id = kNoInstr;
  size_t stage = 0;
};

struct RowStages {
  std::vector<RowStage> stages;
  std::vector<KeptValue> kept;
  std::vector<const Store*> row_stores;  // Made once, after the stages.
};

// Without `keep`, each stage computes all that it needs.
RowStages plan_row_stages(const Body& body, bool keep);

}  // namespace glow
