#include <array>

#include "torch_glow/ir/error.h"
#include "torch_glow/ir/printer.h"
#include "torch_glow/ir/verifier.h"
#include "torch_glow/passes/passes.h"

namespace glow {
namespace {

struct Pass {
  std::string_view name;
  Graph (*run)(const Graph&, const PassOptions&);
};

constexpr std::array kPipeline{
    Pass{"remove_empty_tensors", remove_empty_tensors},
    Pass{"merge_common_nodes", merge_common_nodes},
    Pass{"fold_batch_norm", fold_batch_norm},
    Pass{"expand_thin_products", expand_thin_products},
    Pass{"use_winograd", use_winograd},
    Pass{"split_reductions", split_reductions},
    Pass{"assign_layouts", assign_layouts},
};

}  // namespace

Graph optimize(Graph graph, const PassOptions& options) {
  for (const Pass& pass : kPipeline) {
    Graph next = remove_dead_nodes(pass.run(graph, options));
    if (next == graph) continue;
    verify(next);
    if (should_dump(pass.name)) dump(pass.name, text(next));
    graph = std::move(next);
  }
  return graph;
}

}  // namespace glow
