// What every front end needs to hand one kind of call to the rules, and what it gets back.
#pragma once

#include <stdexcept>
#include <variant>

#include "fusion/operands.h"
#include "torch_glow/aten/lowering.h"
#include "torch_glow/runtime/settings.h"

namespace glow::fusion {

struct Tape;

// An output that is arithmetic on sizes and numbers, which eager has on the CPU.
struct SizeOutput {
  size_t index = 0;
  IValue number;  // None unless it is one number, and known without a run.
};

// For each value of a group's graph, a hash of what a plan would be keyed by if it were an input.
using Forms = std::vector<size_t>;

struct Translation {
  // Its inputs are the frozen tensors and then the call's. After the group's outputs, its results
  // go on with one Bool for each guard that depends on data.
  aten::Lowered lowered;
  std::vector<Symbol> kinds;  // Of the nodes that were walked.
  int64_t tensor_operators = 0;
  bool detaches = false;          // It calls aten::detach, whose result must not need a gradient.
  std::vector<SizeOutput> sizes;  // Only beside CUDA tensors.
  std::vector<size_t> untracked;  // Outputs that share memory, but are no views to autograd.
  Forms forms;                    // Only if the body can be cut.
};

struct Refusal {
  std::string reason;
  std::optional<size_t> node;  // The place of the top-level node at fault, if it is one.
  std::string kind;            // That node's, as users know it.
  bool is_wanted = false;      // The group holds a blocklisted operator.
};

// The graph does not describe the model for these inputs.
struct GuardFailed : std::runtime_error {
  static constexpr const char* kMessage = "the model reads a value other than the traced one";
  GuardFailed() : std::runtime_error(kMessage) {}
};

// None, a number, a string or a device.
aten::Argument plain_argument(const IValue& value);
c10::Device torch_device(const aten::Device& device);

// A lowering that is given the operands' tensors one by one, in the order in which they are listed.
class Importer {
 public:
  // It records on the tape, if there is one.
  Importer(const Operands& operands, const Settings& settings, Tape* tape);

  void start(const Operands& operands) { tensors_ = operands.tensors.begin(); }
  // As it is stored, whatever its flags say.
  aten::Tensor next_stored(Binding binding);
  // As a known number if it is one, and with the parameters that follow it if it is quantized.
  aten::Tensor next(const Source& source);
  // Says which packed object a record stands for.
  void identify(const aten::Record& record, const IValue& object, Binding binding);

  size_t form_of(aten::Tensor tensor) const;

  // As in Lowering.
  std::vector<aten::Argument> apply(const aten::Call& call);
  aten::Lowered finish(std::span<const aten::Tensor> results);

 private:
  Tape* tape_;
  aten::Lowering lowering_;
  const at::Tensor* const* tensors_ = nullptr;
  int64_t next_input_ = 0;
};

}  // namespace glow::fusion
