#pragma once

#include "backends/cuda/steps/step.h"

namespace glow::cuda {

// For each step, the earlier ones that it must wait for, less those that others among them wait
// for. `offsets` place the temporary buffers in one arena, where a buffer may follow another.
std::vector<std::vector<size_t>> find_predecessors(const std::vector<Step>& steps,
                                                   const std::vector<Buffer>& buffers,
                                                   const std::vector<int64_t>& offsets);

}  // namespace glow::cuda
