#pragma once

#include "backends/cpu/steps/step.h"

namespace glow::cpu {

std::unique_ptr<Step> make_weight_gradient_step(const Kernel& kernel, const StepContext& context);

}  // namespace glow::cpu
