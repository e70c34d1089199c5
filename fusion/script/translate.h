// Walks a group's graph for one kind of call, working out lists, numbers and branches, and handing
// every tensor operator to the rules.
#pragma once

#include "fusion/body.h"
#include "fusion/script/nodes.h"

namespace glow::fusion {

struct GraphSources {
  Sources sources;
  std::vector<const jit::Value*> values;  // One for each frozen source, then each varying one.
};

GraphSources sources_of(jit::Graph& graph);

std::variant<Translation, Refusal> translate(const std::shared_ptr<jit::Graph>& graph,
                                             const Body& body,
                                             std::span<const jit::Value* const> values,
                                             const Operands& operands, const Settings& settings,
                                             Tape* tape);

}  // namespace glow::fusion
