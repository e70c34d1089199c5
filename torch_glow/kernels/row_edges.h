#pragma once

#include <optional>

#include "torch_glow/kernels/body.h"

namespace glow {

// One body for two that are independent and have the same rows, if `edge` has only a few elements
// in each and `middle` goes along its own without gaps, as the parts of a padded image do. The
// middle's row is then an inner loop, beside which the edge's is written out. Slots keep their
// numbers.
std::optional<Body> with_edge(Body middle, const Body& edge);

}  // namespace glow
