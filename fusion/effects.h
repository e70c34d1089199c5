// Which nodes may not change places, apart from one using the other's result.
#pragma once

#include <torch/csrc/jit/ir/alias_analysis.h>

#include <memory>
#include <unordered_map>
#include <unordered_set>

#include "fusion/nodes.h"

namespace glow::fusion {

// Of a node together with everything in its blocks.
struct Effect {
  std::vector<jit::Value*> writes;
  bool random = false;
  bool barrier = false;  // It prints, raises, sets an attribute or runs code that we cannot see.
};

// Describes a graph as it was at construction.
class Effects {
 public:
  explicit Effects(const std::shared_ptr<jit::Graph>& graph);

  const Effect& of(const jit::Node* node) const;
  // Whether one writes memory that the other uses.
  bool conflict(jit::Node* a, jit::Node* b) const;
  // For a list: whether items are added, removed or replaced.
  bool is_written(const jit::Value* value) const;
  bool is_assigned(const std::string& attribute) const;
  // Whether any tensor may change its shape in place.
  bool resizes() const { return resizes_; }

 private:
  void collect(jit::Block* block, Effect& whole);
  bool writes_into(jit::Node* writer, jit::Node* user) const;
  std::vector<jit::Value*> with_loop_sources(std::vector<jit::Value*> values) const;
  const jit::AliasDb& aliases() const;

  std::shared_ptr<jit::Graph> graph_;
  std::unordered_map<const jit::Node*, Effect> effects_;
  std::unordered_set<std::string> assigned_;
  std::vector<jit::Value*> changed_containers_;
  // A loop's result may be its initial value, and a turn's input the last turn's output. PyTorch's
  // alias analysis sees neither. The first of each pair may be the second.
  std::vector<std::pair<jit::Value*, jit::Value*>> carried_;
  bool hidden_assignments_ = false, resizes_ = false, pure_ = true;
  mutable std::unique_ptr<jit::AliasDb> aliases_;
};

}  // namespace glow::fusion
