// A group compiled for one kind of call, and all that it takes to run it on tensors.
#pragma once

#include "fusion/changes.h"
#include "fusion/output_pool.h"
#include "fusion/translation.h"
#include "torch_glow/ir/printer.h"
#include "torch_glow/report/report.h"
#include "torch_glow/runtime/backend.h"

namespace glow::fusion {

class Plan {
 public:
  // `frozen` outlives the plan. Throws Unsupported.
  Plan(Translation translation, size_t output_count, const Operands& frozen, Compiler& compiler,
       const Placement& placement, OutputAllowance& allowance);

  // Appends the group's outputs and returns null, or else changes nothing and returns why PyTorch
  // must run this call. Throws GuardFailed. A `dry` run leaves the outputs' elements unset, and
  // writes no input.
  const char* run(const Operands& operands, int threads, Outputs& outputs, bool dry) const;

  // The call's tensors that a run writes.
  Outputs written(const Operands& operands) const;
  const Executable& executable() const { return *executable_; }
  CompiledGroup describe(const std::string& backend, const std::vector<Operator>& operators) const;

  const bool dumps_times = should_dump("times");

 private:
  struct Buffer {
    at::ScalarType type;
    Shape shape;
    Strides strides;
    std::optional<int64_t> input;  // One that the executable can replace with it as it goes.
    int64_t byte_offset = 0;       // Into that input.
  };
  // An input, or a part of it, gets the elements of a buffer.
  struct Write {
    int64_t input = 0, output = 0;
    std::optional<aten::Result::View> part;
  };
  // The graph's input `index` starts inside one of the call's.
  struct Window {
    int64_t index = 0, input = 0, byte_offset = 0;
  };

  bool write_in_patches(Graph& graph, std::vector<Update>& updates);
  void add_buffers(const Graph& graph);
  at::Tensor allocate(const Buffer& buffer) const;
  const at::Tensor& input(const Operands& operands, int64_t index) const;
  // Why these tensors cannot be run on, though they have the plan's key. Null if they can.
  const char* operand_obstacle(const Operands& operands) const;

  const Operands& frozen_;
  std::shared_ptr<const Executable> executable_;
  int device_;  // As in Placement.
  std::vector<SizeOutput> sizes_;
  std::vector<size_t> untracked_;
  std::vector<Buffer> buffers_;
  std::vector<aten::Result> results_, verdicts_;
  std::vector<aten::QuantizedOutput> quantized_;
  std::vector<Write> writes_;
  std::optional<Changes> changes_;
  std::vector<Window> windows_;
  std::vector<size_t> written_;    // Their places among the call's tensors.
  std::vector<int64_t> detached_;  // Inputs that may come back through aten::detach.
  std::vector<Symbol> kinds_;
  int64_t tensor_operators_;
};

}  // namespace glow::fusion
