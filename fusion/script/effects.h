// Which nodes may not change places, apart from one using the other's result.
#pragma once

#include <torch/csrc/jit/ir/alias_analysis.h>

#include <memory>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "fusion/script/nodes.h"

namespace glow::fusion {

// Whether the schema says that its operator writes it, or its items.
bool is_declared_written(const c10::Argument& argument);
// The inputs that the node itself writes, as far as is known of its operator.
std::vector<jit::Value*> written_inputs(jit::Node* node);
// Whether it may give one of them another shape.
bool may_resize(const jit::Node* node);
// The inputs and constants that a trace writes for some shapes and strides, as it does through
// the result of a `reshape` or a `contiguous` wherever that makes no copy. Python may write any
// input that it is given.
std::vector<jit::Value*> write_roots(jit::Graph& trace);
// The inputs and constants that a graph may return, whole or as views.
std::vector<jit::Value*> result_roots(jit::Graph& graph);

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
  std::vector<jit::Value*> with_hidden_sources(std::vector<jit::Value*> values) const;
  const jit::AliasDb& aliases() const;

  std::shared_ptr<jit::Graph> graph_;
  std::unordered_map<const jit::Node*, Effect> effects_;
  std::unordered_set<std::string> assigned_;
  std::vector<jit::Value*> changed_containers_;
  // The first of each pair may share memory with the second, which PyTorch's alias analysis misses:
  // a loop's result and its initial value, a turn's input and the last turn's output, and the
  // result and the operand of an operator whose schema hides a view.
  std::vector<std::pair<jit::Value*, jit::Value*>> hidden_aliases_;
  std::vector<jit::Value*> writes_;
  mutable std::optional<std::vector<jit::Value*>> hidden_writes_;
  bool hidden_assignments_ = false, resizes_ = false, pure_ = true;
  mutable std::unique_ptr<jit::AliasDb> aliases_;
};

}  // namespace glow::fusion
