#include "python/bindings/state.h"

#include <torch/csrc/jit/python/pybind.h>

#include <set>

#include "fusion/script/effects.h"
#include "fusion/script/snapshot.h"

namespace glow::python {
namespace {

namespace jit = torch::jit;
using c10::IValue;
using Names = std::set<std::string>;

Names names_in(jit::Graph& graph, c10::Symbol kind) {
  Names names;
  fusion::for_each_node(graph.block(), [&](jit::Node* node) {
    const bool is_path =
        kind == c10::prim::GetAttr && node->kind() == kind && node->output()->type()->is_module();
    if (node->kind() == kind && !is_path) names.insert(node->s(c10::attr::name));
  });
  return names;
}

std::shared_ptr<jit::Graph> folded(jit::Graph& method, const jit::Module& module) {
  std::shared_ptr<jit::Graph> graph = method.copy();
  fusion::fold_attributes(graph, module._ivalue());
  return graph;
}

// The attributes that an inlined method may assign. No attribute of such a name is compiled in.
Names assigned_attributes(jit::Graph& method, const jit::Module& module) {
  if (names_in(method, c10::prim::SetAttr).empty()) return {};
  return names_in(*folded(method, module), c10::prim::SetAttr);
}

// The attributes that an inlined method must read on each call, and the weights that it writes.
std::pair<Names, std::vector<at::Tensor>> state_of(jit::Graph& method, const jit::Module& module) {
  const std::shared_ptr<jit::Graph> graph = folded(method, module);
  const fusion::Effects effects(graph);
  std::vector<at::Tensor> written;
  fusion::for_each_node(graph->block(), [&](jit::Node* node) {
    if (node->kind() != c10::prim::Constant) return;
    const IValue value = jit::toIValue(node->output()).value_or(IValue());
    if (value.isTensor() && effects.is_written(node->output())) written.push_back(value.toTensor());
  });
  return {names_in(*graph, c10::prim::GetAttr), written};
}

}  // namespace

void bind_state(pybind11::module_& module) {
  module.def("assigned_attributes", &assigned_attributes);
  module.def("state_of", &state_of);
}

}  // namespace glow::python
