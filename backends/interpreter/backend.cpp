// Runs a graph one node at a time, on one thread. It is the oracle for the passes and the code
// generators, and so shares no code with them.
#include "backends/interpreter/backend.h"

#include <algorithm>
#include <utility>

#include "backends/interpreter/nodes.h"
#include "torch_glow/ir/error.h"
#include "torch_glow/ir/printer.h"
#include "torch_glow/ir/verifier.h"

namespace glow::interpreter {
namespace {

Array evaluate(const op::Constant& constant, const TensorType& type, const Operands&) {
  return Array::read(type, constant.bytes.data(), contiguous_strides(type.shape));
}

Array evaluate(const op::Fill& fill, const TensorType& type, const Operands&) {
  Array element({type.dtype, {}});
  if (is_float(type.dtype)) {
    element.set(0, fill.value.as_double());
  } else {
    element.set(0, fill.value.bits);
  }
  Array out(type);
  for (int64_t i = 0, count = out.size(); i < count; ++i) out.copy(i, element, 0);
  return out;
}

Array evaluate(const op::Iota& iota, const TensorType& type, const Operands&) {
  Array out(type);
  for (int64_t i = 0; i < iota.count; ++i) out.set(i, i);
  return out;
}

Array evaluate(const op::Reshape&, const TensorType& type, const Operands& in) {
  return in[0].as(type);
}

Array evaluate(const op::Layout&, const TensorType&, const Operands& in) { return in[0]; }

class Program final : public Executable {
 public:
  explicit Program(Graph graph) : graph_(std::move(graph)), last_use_(graph_.size(), kDead) {
    for (const Output& output : graph_.outputs) last_use_[output.node] = graph_.size();
    for (NodeId check : graph_.checks) last_use_[check] = graph_.size();
    for (NodeId id = graph_.size() - 1; id >= 0; --id) {
      if (last_use_[id] == kDead) continue;
      for (NodeId operand : graph_[id].operands) {
        last_use_[operand] = std::max(last_use_[operand], id);
      }
    }
  }

  bool run(std::span<const void* const> inputs, std::span<void* const> outputs,
           int /*threads*/) const override {
    KernelWatcher* watcher = KernelWatcher::active;
    if (watcher != nullptr) watcher->start(*this);
    size_t step = 0;
    std::vector<Array> values(graph_.size());
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (last_use_[id] == kDead) continue;
      if (watcher != nullptr) is_kernel(id) ? watcher->begin(step++) : watcher->end();
      const Node& node = graph_[id];
      Operands operands;
      for (NodeId operand : node.operands) operands.push_back(values[operand]);
      values[id] = std::visit(
          Overloaded{[&](const op::Input& input) {
                       return Array::read(input.type, inputs[input.index], input.strides);
                     },
                     [&](const auto& op) { return evaluate(op, node.type, operands); }},
          node.op);
      for (NodeId operand : node.operands) {
        if (last_use_[operand] == id) values[operand] = {};
      }
    }
    if (watcher != nullptr) watcher->end();
    for (NodeId check : graph_.checks) {
      if (values[check].integer(0) == 0) return false;
    }
    for (size_t i = 0; i < graph_.outputs.size(); ++i) {
      values[graph_.outputs[i].node].write(outputs[i], graph_.outputs[i].strides);
    }
    return true;
  }

  std::vector<KernelInfo> kernels() const override {
    std::vector<KernelInfo> all;
    std::vector<bool> is_output(graph_.size());
    for (const Output& output : graph_.outputs) is_output[source_of(output.node)] = true;
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (!is_kernel(id)) continue;
      const Node& node = graph_[id];
      KernelInfo& info =
          all.emplace_back(describe_work(graph_, {&id, 1}, id, numel(node.type.shape)));
      info.name = text(to_string(node.op), " -> ", node.type);
      info.bytes = node.type.bytes();
      info.writes = {id};
      info.writes_output = is_output[id];
      for (NodeId operand : node.operands) {
        info.bytes += elements_read(graph_, node, operand) * size_of(graph_[operand].type.dtype);
        info.reads.push_back(source_of(operand));
        info.reads_input |= is_activation(graph_[source_of(operand)]);
      }
    }
    return all;
  }

 private:
  static constexpr NodeId kDead = -1;

  // The first node behind those that only pass their elements on.
  NodeId source_of(NodeId id) const {
    while (graph_[id].is<op::Reshape, op::Layout>()) id = graph_[id].operands[0];
    return id;
  }

  bool is_kernel(NodeId id) const {
    return last_use_[id] != kDead && source_of(id) == id &&
           !graph_[id].is<op::Input, op::Constant>();
  }

  Graph graph_;
  std::vector<NodeId> last_use_;  // The graph's size for a value that is needed at the end.
};

class Interpreter final : public Compiler {
 public:
  std::shared_ptr<const Executable> compile(const Graph& graph) override {
    verify(graph);
    return std::make_shared<Program>(graph);
  }
};

}  // namespace

std::unique_ptr<Compiler> make_compiler(const Host& /*host*/) {
  return std::make_unique<Interpreter>();
}

}  // namespace glow::interpreter
