// Sanitizers cannot see into generated code. With TORCH_GLOW_GUARD_PAGES=1, a program first runs
// twice on copies of its buffers that start, and then end, at a page which faults on any access.
#pragma once

#include <span>
#include <vector>

#include "backends/cpu/steps/step.h"
#include "torch_glow/runtime/guarded_blocks.h"

namespace glow::cpu {

class GuardedRuns {
 public:
  static bool are_wanted();

  GuardedRuns(const Graph& graph, const Schedule& schedule, const StepContext& context,
              int64_t first_constant);

  // The steps come in their order, each with the kernels that it was made for, and outlive this.
  void add(const Step& step, std::span<const Kernel> kernels, int most_workers);
  // Writes nothing that the caller can see.
  void run(std::span<const void* const> inputs, std::span<const void* const> constants,
           int workers) const;

 private:
  struct Region {
    int64_t room = 0;
    // The bytes that an input takes up, from its first element.
    int64_t input = -1, first_byte = 0, bytes = 0;
    std::vector<std::byte> table;
  };
  struct Entry {
    const Step* step;
    std::vector<Place> places;
    int most_workers;
  };

  void run_at(GuardedBlocks::Edge edge, std::span<const void* const> sources, int workers) const;

  int64_t first_constant_;
  std::vector<Region> regions_;  // One for each buffer.
  std::vector<Entry> entries_;
};

}  // namespace glow::cpu
