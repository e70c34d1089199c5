// What a front end tells the engine about one group.
#pragma once

#include <atomic>
#include <memory>

#include "fusion/translation.h"
#include "torch_glow/report/report.h"

namespace glow::fusion {

// Has PyTorch run a group's nodes, and appends the outputs. There may be smaller groups among them.
class Fallback {
 public:
  virtual ~Fallback() = default;
  virtual void run(Inputs inputs, Outputs& outputs) const = 0;
};

// Set by a piece of a cut that cannot be compiled, perhaps only since it stands alone: it may write
// to one of two views that another piece has made. The group is then planned whole again.
using Veto = std::shared_ptr<std::atomic<bool>>;

// The parts of a group that never change. Any number of threads use it, without the GIL.
class Body {
 public:
  Body(Sources sources, size_t output_count)
      : sources(std::move(sources)),
        frozen(this->sources.frozen, {}, true),
        output_count(output_count) {}
  virtual ~Body() = default;

  // The frozen tensors but for the numbers, which a plan holds itself.
  std::span<const at::Tensor* const> weights() const {
    return {frozen.tensors.data(), frozen.tensors.size() - sources.frozen_numbers};
  }

  // Those that hold for a call now, or null if the group is turned off.
  virtual SharedSettings settings() const = 0;
  // Throws GuardFailed if shapes and arguments alone show that a guard fails. `tape` may be null.
  virtual std::variant<Translation, Refusal> translate(const Operands& operands,
                                                       const Settings& settings,
                                                       Tape* tape) const = 0;

  virtual const Fallback& original() const = 0;
  // The nodes in smaller groups, around what was refused.
  virtual std::shared_ptr<const Fallback> pieces_around(const Refusal& refusal,
                                                        const SharedSettings& settings) const = 0;
  // The nodes in smaller groups, of which few see what differs between two translations. May be
  // null.
  virtual std::shared_ptr<const Fallback> cut(const Forms& /*before*/, const Forms& /*after*/,
                                              const SharedSettings& /*settings*/,
                                              const Veto& /*veto*/) const {
    return nullptr;
  }

  // Its tensor operators, in the order of their origins.
  virtual std::vector<Operator> operators() const = 0;

  const Sources sources;
  const Operands frozen;
  const size_t output_count;
  int64_t uses = 1;  // How many places of its graph call it. Their outputs may all live at once.
  Veto veto;         // Only in a piece of a cut.
};

}  // namespace glow::fusion
