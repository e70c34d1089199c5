// Decides, node by node, what may go into a group.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>

#include "fusion/script/effects.h"
#include "fusion/script/pass.h"

namespace glow::fusion {

struct Role {
  // It belongs to exactly one group.
  bool member = false;
  // It is free and gives the same result anywhere, so each group that needs it gets a copy:
  // constants, attribute reads, size arithmetic, lists.
  bool copied = false;
  // Its results follow from shapes, attributes and plain arguments, and so are known to a plan.
  bool known = false;
  bool from_attributes = false;  // Known, from constants and attributes alone.
  std::string reason;            // Why it is neither a member nor copied.

  bool fusible() const { return member || copied; }
};

class Roles {
 public:
  Roles(jit::Graph& graph, const Effects& effects, const FuseOptions& options);

  const Role& operator[](const jit::Node* node) const;
  void leave_to_pytorch(const jit::Node* node, std::string reason);

 private:
  void classify_block(jit::Block* block, bool in_range);
  Role classify(jit::Node* node, bool in_range) const;
  Role classify_bookkeeping(jit::Node* node) const;
  Role classify_tensor_operator(jit::Node* node) const;
  Role classify_branch(jit::Node* node) const;
  bool is_known(const jit::Value* value) const;
  bool is_repacked(const jit::Value* value) const;
  bool is_size_tensor(const jit::Value* value) const;
  bool touches_written(jit::Node* node, bool (*matters)(const jit::Value*)) const;
  bool leaves_groups(const jit::Value* value) const;

  const Effects& effects_;
  const FuseOptions& options_;
  std::unordered_map<const jit::Node*, Role> roles_;
  std::unordered_set<const jit::Value*> loop_numbers_;
};

}  // namespace glow::fusion
