#pragma once

#include "backends/cuda/steps/step.h"

namespace glow::cuda {

// Makes one launch of generated kernels that are independent, and that are too small to fill the
// GPU or are equal products. A step may move ahead of others for it.
std::vector<Step> join_steps(std::vector<Step> steps, int multiprocessors);

}  // namespace glow::cuda
