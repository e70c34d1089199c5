// Tracing and freezing share a graph's constants with the user's model. After a change to that
// model, the weights that were packed would be old and the others new. So they are copied.
#pragma once

#include <span>
#include <unordered_set>

#include "fusion/script/nodes.h"

namespace glow::fusion {

// The storages of some tensors, which must outlive it.
class Storages {
 public:
  Storages() = default;
  explicit Storages(std::span<const at::Tensor> tensors);

  void add(const IValue& value);
  // Whether any tensor of the value lies in one of them.
  bool hold(const IValue& value) const;

 private:
  std::unordered_set<const void*> storages_;
};

// Copies the tensors in the graph's constants, but for those that lie in the memory of the `owned`.
void own_constants(jit::Graph& graph, std::span<const at::Tensor> owned = {});

// The same for one constant of a frozen module. The executor makes a graph for each kind of input,
// and all of one module's get the copies that the first got.
void own_frozen_constant(jit::Node* constant);

}  // namespace glow::fusion
