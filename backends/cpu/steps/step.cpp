#include "backends/cpu/steps/step.h"

#include "backends/cpu/steps/bag_step.h"
#include "backends/cpu/steps/chain_step.h"
#include "backends/cpu/steps/sparse_step.h"
#include "backends/cpu/steps/weight_gradient_step.h"
#include "torch_glow/passes/passes.h"

namespace glow::cpu {

StepContext::Bound StepContext::generalize(const Body& body, bool all_sizes) const {
  GeneralBody general =
      history != nullptr ? history->generalize(body, all_sizes) : generalize_sizes(body);
  return {{std::move(general.body), index_reach(body) < (1 << 30)}, std::move(general.parameters)};
}

std::shared_ptr<const SparseMatrix> StepContext::sparse_weights(const Kernel& kernel) const {
  if (!kernel.anchor || !kernel.anchor->is<op::MatMul, op::Conv>()) return nullptr;
  const auto found = sparse.find(kernel.anchor->operands[1]);
  return found == sparse.end() ? nullptr : found->second;
}

bool is_narrow(const Kernel& kernel, const Target& target) {
  const Node& anchor = kernel.anchor.value();
  return anchor.is<op::Conv>() && !is_integer_product(anchor) &&
         has_narrow_groups(kernel.operands[1].type.shape, target.panel(anchor.type.dtype));
}

std::unique_ptr<Step> make_step(std::span<const Kernel> kernels, const StepContext& context) {
  if (kernels.back().takes_lines) return make_chain_step(kernels, context);
  if (kernels.size() > 1) return make_joint_step(kernels, context);
  const Kernel& kernel = kernels.front();
  if (!kernel.anchor) return make_loop_step(kernel, context);
  const Node& anchor = *kernel.anchor;
  if (auto weights = context.sparse_weights(kernel))
    return make_sparse_step(kernel, context, std::move(weights));
  if (anchor.is<op::Attention>()) return make_attention_step(kernel, context);
  if (anchor.is<op::Recurrence>()) return make_recurrence_step(kernel, context);
  if (anchor.is<op::Scan>()) return make_scan_step(kernel, context);
  if (anchor.is<op::ArgSort>()) return make_sort_step(kernel, context);
  if (anchor.is<op::BagSum>()) return make_bag_step(kernel, context);
  if (anchor.is<op::WeightGradient>()) return make_weight_gradient_step(kernel, context);
  if (anchor.is<op::Scatter>()) return make_scatter_step(kernel, context);
  if (anchor.is<op::Conv>() && !anchor.as<op::Conv>()->tile.empty())
    return make_winograd_step(kernel, context);
  if (is_narrow(kernel, context.jit.target)) return make_depthwise_step(kernel, context);
  return make_product_step(kernel, context);
}

}  // namespace glow::cpu
