// One saved graph, with the calls that it stands for.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <atomic>

#include "fusion/saved/pattern.h"
#include "fusion/script/program.h"
#include "torch_glow/runtime/mutex.h"

namespace glow::fusion {

// It is made from a record with these fields:
//   graph, state   As a GraphStore gave them.
//   settings       Without them, PyTorch runs the graph.
//   shapes         If present, it only serves calls whose tensors have these sizes and dtypes.
//   pattern        If absent, the graph takes the method's own arguments, whatever they are.
//   written        The inputs to put back after a failure, and
//   draws          whether to do so with the random generators of the CPU and the inputs.
//   no_autocast    Whether autocast around a call has no effect.
// Any number of threads may use it, none of them holding the GIL.
class Variant {
 public:
  Variant(jit::Module graphs, const Record& record);

  // Gives the graph's inputs if the call's arguments suit it, and otherwise perhaps the cause.
  bool accepts(std::span<const IValue> arguments, std::span<const IValue> state, CallValues& inputs,
               const std::vector<std::string>* names = nullptr, std::string* cause = nullptr) const;

  // A captured graph that throws has changed nothing.
  IValue run(const CallValues& inputs) const;

  // After `run` has failed a guard: which one, if the graph can tell.
  std::string failed_guard(const CallValues& inputs) const;

  bool is_captured() const { return pattern_.has_value(); }
  bool is_for_some_shapes() const { return shapes_.has_value(); }
  std::optional<Settings> settings() const;

 private:
  const Program& program() const;

  jit::Module graphs_;
  std::string name_;
  std::vector<int64_t> state_, written_;
  std::optional<Record> settings_;
  std::optional<std::vector<IValue>> shapes_;
  std::optional<Pattern> pattern_;
  bool draws_, no_autocast_;

  // It is fused at the first call, since a module that is only being saved has none.
  mutable Mutex mutex_;
  mutable std::optional<Program> program_;
  mutable std::atomic<bool> is_fused_ = false;
};

}  // namespace glow::fusion
