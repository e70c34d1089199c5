#include <algorithm>
#include <array>

#include "torch_glow/ir/error.h"
#include "torch_glow/ir/printer.h"
#include "torch_glow/ir/verifier.h"
#include "torch_glow/passes/passes.h"
#include "torch_glow/runtime/interrupts.h"

namespace glow {
namespace {

struct Pass {
  std::string_view name;
  Graph (*run)(const Graph&, const PassOptions&);
  // If given, a graph without such a node skips the pass, which would only copy it.
  bool (*concerns)(const Node&) = nullptr;
};

bool is_empty(const Node& node) { return numel(node.type.shape) == 0; }
bool has_half_type(const Node& node) { return is_half(node.type.dtype); }
bool is_conv(const Node& node) { return node.is<op::Conv>(); }
bool is_weight_gradient(const Node& node) { return node.is<op::WeightGradient>(); }
bool slides_window(const Node& node) { return is_conv(node) || is_weight_gradient(node); }

bool is_gather(const Node& node) { return node.is<op::Gather>(); }
bool may_absorb_casts(const Node& node) { return node.is<op::Scan, op::Scatter, op::BagSum>(); }
bool is_matmul(const Node& node) { return node.is<op::MatMul>(); }
bool folds_several_axes(const Node& node) {
  return node.is<op::Reduce>() && node.as<op::Reduce>()->axes.size() > 1;
}

constexpr std::array kPipeline{
    Pass{"remove_empty_tensors", remove_empty_tensors, is_empty},
    Pass{"merge_common_nodes", merge_common_nodes},
    Pass{"join_weight_checks", join_weight_checks},
    Pass{"crop_unread", crop_unread, is_matmul},
    Pass{"gather_first", gather_first, is_gather},
    Pass{"widen_rows", widen_rows, has_half_type},
    Pass{"absorb_casts", absorb_casts, may_absorb_casts},
    Pass{"fold_batch_norm", fold_batch_norm, is_conv},
    Pass{"scale_weights", scale_weights, is_conv},
    Pass{"expand_weight_gradients", expand_weight_gradients, is_weight_gradient},
    Pass{"expand_thin_products", expand_thin_products},
    Pass{"use_winograd", use_winograd, slides_window},
    Pass{"widen_short_axes", widen_short_axes, folds_several_axes},
    Pass{"split_reductions", split_reductions},
    Pass{"share_reshaped_copies", share_reshaped_copies, is_matmul},
    Pass{"assign_layouts", assign_layouts},
};

}  // namespace

Graph optimize(Graph graph, const PassOptions& options) {
  for (const Pass& pass : kPipeline) {
    if (pass.concerns && std::ranges::none_of(graph.nodes, pass.concerns)) continue;
    poll_interrupts();
    Graph next = remove_dead_nodes(pass.run(graph, options));
    if (next == graph) continue;
    verify(next);
    if (should_dump(pass.name)) dump(pass.name, text(next));
    graph = std::move(next);
  }
  return graph;
}

}  // namespace glow
