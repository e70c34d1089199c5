// Keeps source graphs as the methods of a module, which TorchScript knows how to save.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <unordered_map>

#include "fusion/script/nodes.h"

namespace glow::fusion {

// Gives `module` a method. The graph's first input is the module.
jit::Function& add_method(jit::Module& module, const std::string& name,
                          const std::shared_ptr<jit::Graph>& graph);

// A graph's constants become attributes, so that equal weights are stored once. What it may change
// is kept apart, as state, and becomes its last inputs.
class GraphStore {
 public:
  struct Stored {
    std::string name;
    std::vector<int64_t> state;  // The places in `state()` of its last inputs.
  };

  GraphStore();

  // The graph's first input is `owner`, if there is one, and its last ones are `state`. Where it
  // names one of the `movable` devices, it follows a load's map_location.
  Stored add(jit::Graph& source, const std::optional<IValue>& owner, std::vector<IValue> state,
             const std::vector<c10::Device>& movable);

  const jit::Module& graphs() const { return graphs_; }
  const std::vector<IValue>& state() const { return state_; }

 private:
  jit::Value* read(jit::Value* self, const std::string& kind, const IValue& value,
                   const c10::TypePtr& type);
  jit::Value* lift(jit::Value* self, const IValue& value, const c10::TypePtr& type);
  int64_t place_of(const IValue& state);
  // Whether its storage has been seen with another dtype. A file gives each storage only one.
  bool reinterprets(const IValue& value);

  jit::Module graphs_;
  std::vector<IValue> state_;
  std::unordered_multimap<size_t, std::string> attributes_;  // By a hash of their values.
  std::unordered_map<const c10::StorageImpl*, c10::ScalarType> dtypes_;
};

// The graph as it was added, with its constants back in it and without its owner.
std::shared_ptr<jit::Graph> restored_graph(const jit::Module& graphs, const std::string& name);

}  // namespace glow::fusion
