// The parts of its inputs that a plan changes, which may be less than it stores.
#pragma once

#include <functional>

#include "fusion/journal.h"
#include "torch_glow/passes/split_updates.h"

namespace glow::fusion {

class Changes {
 public:
  Changes(const Graph& graph, std::span<const Update> updates, bool is_on_host);

  // Tells the journal of them before a run. `sources` are that run's.
  void announce(Journal& journal, const std::function<const at::Tensor&(int64_t)>& input,
                std::span<const void* const> sources) const;

 private:
  struct Change {
    int64_t input = 0;
    std::optional<ChangedPart> part;  // Or else all of it.
    // Gives the part's indices, if they are cheap. Only the box around them changes.
    std::shared_ptr<const Executable> indices;
    Axes axes;                    // The Scatter's.
    std::vector<int64_t> counts;  // Of each index's elements.
  };

  static ChangedPart narrowed(const Change& change, std::span<const void* const> sources);

  std::vector<Change> changes_;
};

}  // namespace glow::fusion
