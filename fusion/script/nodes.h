// What can be told from one TorchScript node alone.
#pragma once

#include <torch/csrc/jit/ir/ir.h>

#include <string>
#include <vector>

#include "torch_glow/ir/graph.h"

namespace glow::fusion {

namespace jit = torch::jit;
using c10::IValue;
using c10::Symbol;

inline const Symbol kFusionGroup = Symbol::fromQualString("glow::FusionGroup");
inline const Symbol kGuard = Symbol::fromQualString("glow::guard");

bool is_tensor(const jit::Value* value);
// Whether it is a tensor or a container that may hold one.
bool holds_tensor(const c10::Type& type);
// Whether a plan can be keyed by it: it is made of numbers, strings, devices, tensors, packed
// weights and None.
bool is_keyable(const jit::Value* value);

// A constant that holds tensors or packed objects.
bool is_weight_constant(const jit::Node* node);
// Whether its operator is declared to take or give tensors, and not just items of any type.
bool speaks_of_tensors(const jit::Node* node);
// A size, a dtype or the like, which costs nothing and reads no element.
bool reads_metadata(const jit::Node* node);
// It turns a number or a shape into a tensor, as a trace does for its size arithmetic.
bool wraps_size(const jit::Node* node);
// It turns a tensor into a number that is only used as a scale or a zero point, and so may stay a
// tensor inside a group.
bool gives_parameter(const jit::Node* node);
// The GPU to which it moves a CPU constant that is more than a number. The tracer records
// `torch.tensor([...], device=gpu)` and an index that is a list in this way.
std::optional<c10::Device> upload_target(const jit::Node* node);
// Work on tensors, as `explain` counts it.
bool is_tensor_operator(const jit::Node* node);
// Builds, takes apart or computes on lists, tuples and numbers, with no effect but its results.
bool is_bookkeeping(const jit::Node* node);

// Why no call of this tensor operator can be compiled, or nothing if some can.
std::string why_unsupported(const jit::Node* node);

// The name that users know it by.
std::string operator_name(const jit::Node* node);
bool is_blocklisted(const jit::Node* node, const std::vector<std::string>& blocklist);
// Every name that a blocklist may hold.
std::vector<std::string> operator_names();
// "file:line" in the user's code, if the node remembers it.
std::string source_line(const jit::Node* node);
// Such as "layer1.0.conv1", if the node remembers it.
std::string module_path(const jit::Node* node);
// The scope that makes a traced node remember this path.
jit::ScopePtr scope_of_module(const std::string& path);
// Tells it from the other nodes of its graph, if it has a result.
Origin origin_of(const jit::Node* node);

// Calls `visit` on each node of a block and of the blocks within it, in order.
template <typename Visit>
void for_each_node(jit::Block* block, Visit&& visit) {
  for (jit::Node* node : block->nodes()) {
    visit(node);
    for (jit::Block* inner : node->blocks()) for_each_node(inner, visit);
  }
}

// Calls `visit` on each value that a node, or anything in its blocks, uses.
template <typename Visit>
void for_each_operand(jit::Node* node, Visit&& visit) {
  for (jit::Value* input : node->inputs()) visit(input);
  for (jit::Block* block : node->blocks()) {
    for (jit::Node* inner : block->nodes()) for_each_operand(inner, visit);
    for (jit::Value* output : block->outputs()) visit(output);
  }
}

}  // namespace glow::fusion
