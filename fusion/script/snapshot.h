#pragma once

#include "fusion/script/nodes.h"

namespace glow::fusion {

// Turns the attributes that an inlined method reads and never assigns into constants. `module` is
// its first input, and nothing else may change it. Unlike torch.jit.freeze, this registers no new
// class with PyTorch, which would keep the weights alive for ever.
void fold_attributes(std::shared_ptr<jit::Graph>& graph, const IValue& module);

// A memo for IValue::deepcopy, which by itself parts tensors that are views of one another, so that
// a write to one no longer shows in the rest.
IValue::HashIdentityIValueMap copies_of_views(const IValue& whole);

}  // namespace glow::fusion
