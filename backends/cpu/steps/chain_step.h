// Convolutions that run depth first: each worker takes a few lines of the image through all of
// them, so that the wide tensors in between never leave its cache.
#pragma once

#include "backends/cpu/steps/step.h"

namespace glow::cpu {

// A convolution over images that can make one line of its result at a time. Lines count through the
// whole batch.
class LineStep : public Step {
 public:
  // With `ring_bytes`, its input wraps around after so many bytes, which are whole lines.
  virtual void run_line(const Worker& worker, int64_t line, int64_t ring_bytes) const = 0;
};

std::unique_ptr<LineStep> make_product_lines(const Kernel& kernel, const StepContext& context);
std::unique_ptr<LineStep> make_depthwise_step(const Kernel& kernel, const StepContext& context);

// Sets `takes_lines` and `joins_previous` where that pays.
void link_chains(Schedule& schedule, const StepContext& context);
std::unique_ptr<Step> make_chain_step(std::span<const Kernel> kernels, const StepContext& context);

}  // namespace glow::cpu
