// A stretch of a tape as a TorchScript module, which PyTorch and a backend can run, and a file
// hold.
#pragma once

#include <filesystem>
#include <set>
#include <span>

#include "fusion/tape.h"
#include "torch_glow/runtime/settings.h"

namespace glow::fusion {

using Handles = std::set<int32_t>;

Handles handles_in(std::span<const aten::Argument> arguments);
Handles handles_written_by(const Tape::Call& call);

class Excerpt {
 public:
  // Makes `calls` on the inputs that `tape` lists, and returns `results`.
  Excerpt(const Tape& tape, std::span<const Tape::Call> calls, const Handles& results);

  // On copies of all that it may write. Without settings, PyTorch runs it.
  std::vector<IValue> run(const SharedSettings& settings) const;

  // Its weights are for `lower`, and not for the pass.
  bool is_frozen() const { return is_frozen_; }
  // About what `save` writes.
  int64_t bytes() const;
  // For torch.jit.load and torch.load.
  void save(const std::filesystem::path& module, const std::filesystem::path& inputs) const;

 private:
  std::vector<IValue> inputs_;  // The module, and then the arguments of its `forward`.
  bool is_frozen_ = false;
};

}  // namespace glow::fusion
