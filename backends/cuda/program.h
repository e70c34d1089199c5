#pragma once

#include "backends/cuda/steps/step.h"

namespace glow::cuda {

// A graph as a list of steps. They reach all memory through a few bases, whose addresses a run
// gives.
class Program {
 public:
  struct Base {
    Buffer::Kind kind = Buffer::Kind::Temporary;  // The arena is the only temporary one, and first.
    int64_t index = 0;                            // Of the input, the output or the table.
    int64_t bytes = 0;                            // Of the arena, an output or a table.
    bool aligned = false;                         // As in Step::Operand.
  };
  using Addresses = std::span<void* const>;

  // The graph has been through `optimize`.
  Program(const Graph& graph, const std::vector<Strides>& strides, const StepContext& context);

  // Queues a range of the steps, one after another.
  void run(size_t first, size_t end, Addresses addresses, Handle stream) const;
  // Queues them all, with none overlapping another.
  void run(Addresses addresses, Handle stream, KernelWatcher& watcher) const;
  // With `early`, a generated kernel may start while the one that it follows is still running.
  void run_step(size_t step, Addresses addresses, Handle stream, bool early) const;
  // Gives a generated kernel's node in an executable graph other addresses.
  void update_node(size_t step, Addresses addresses, Handle executable, Handle node) const;

  bool is_launch(size_t step) const { return std::holds_alternative<Launch>(steps[step].work); }

  // The buffer of each operand's place is a base.
  std::vector<Step> steps;
  std::vector<Base> bases;
  std::vector<std::vector<std::byte>> tables;
  // For each step, the latest of those that it has to wait for.
  std::vector<std::vector<size_t>> predecessors;
  int64_t checks = 0;  // The arena's first bytes, one Bool each.
  Features features;
};

}  // namespace glow::cuda
