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
    std::vector<Array> values(graph_.size());
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (last_use_[id] == kDead) continue;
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
    for (NodeId check : graph_.checks) {
      if (values[check].integer(0) == 0) return false;
    }
    for (size_t i = 0; i < graph_.outputs.size(); ++i) {
      values[graph_.outputs[i].node].write(outputs[i], graph_.outputs[i].strides);
    }
    return true;
  }

  std::vector<std::string> kernels() const override {
    std::vector<std::string> lines;
    for (NodeId id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      if (last_use_[id] == kDead || node.is<op::Input, op::Constant, op::Reshape, op::Layout>()) {
        continue;
      }
      lines.push_back(text(to_string(node.op), " -> ", node.type));
    }
    return lines;
  }

 private:
  static constexpr NodeId kDead = -1;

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
