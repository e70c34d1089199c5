#pragma once

#include "fusion/inspect/narrow.h"
#include "torch_glow/report/report.h"

namespace glow::fusion {

// Only those of the settings that results depend on.
Settings settings_to_reproduce(const Settings& settings);

// Writes a Python program that shows the difference, and beside it the tensors that it reads.
// Returns its path. Throws if it cannot, or if the debug folder has enough of them.
std::filesystem::path write_reproducer(const Culprit& culprit, const Operator& node,
                                       const Settings& settings);

}  // namespace glow::fusion
