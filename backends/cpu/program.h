#pragma once

#include <span>
#include <vector>

#include "backends/cpu/guarded_runs.h"
#include "backends/cpu/memory.h"
#include "backends/cpu/steps/step.h"
#include "torch_glow/runtime/backend.h"

namespace glow::cpu {

// A graph as a list of steps over one arena, run in one parallel region.
class Program {
 public:
  // The graph has been through `optimize`. Inputs from `first_constant` on are a run's `constants`.
  Program(Graph graph, const std::vector<Strides>& strides, int64_t first_constant,
          const StepContext& context, std::span<const Update> updates = {});

  struct Pointers {
    std::span<const void* const> inputs, constants;
    std::span<void* const> outputs;
  };
  enum class Outcome : uint8_t { Done, CheckFailed, Spoiled };
  Outcome run(const Host& host, ArenaPool& arenas, const Pointers& pointers, int threads,
              KernelWatcher* watcher = nullptr) const;

  const std::vector<KernelInfo>& kernels() const { return kernels_; }
  const std::vector<int64_t>& outputs_in_place() const { return outputs_in_place_; }

 private:
  struct Slot {
    enum class Space : uint8_t { Input, Constant, Output, Table, Arena };
    Space space = Space::Arena;
    int64_t index = 0, byte_offset = 0;
  };
  struct Entry {
    std::unique_ptr<Step> step;
    std::vector<Slot> slots;
    int most_workers = 1;
    bool awaits_checks = false;   // It touches an output that may have an input's memory.
    bool checks_indices = false;  // The run fails if its step meets an index out of range.
  };
  struct Call;

  std::byte* resolve(const Call& call, const Slot& slot) const;
  bool checks_hold(const Call& call) const;
  static int shares_of(const Call& call, const Entry& entry);
  void announce(const Call& call, const Entry& entry) const;
  void run_team(const Host& host, Call& call) const;
  void run_member(const Call& call, int rank) const;
  void run_alone(const Call& call, const Entry& entry, int member, int shares = 1) const;
  void run_share(const Call& call, const Entry& entry, int member, Worker worker) const;

  std::vector<Entry> entries_;
  std::vector<KernelInfo> kernels_;
  std::vector<int64_t> outputs_in_place_;
  std::vector<Slot> checks_;
  std::vector<std::vector<std::byte>> tables_;
  int64_t shared_bytes_ = 0, slot_bytes_ = 0, scratch_bytes_ = 0;
  std::vector<size_t> large_;  // The entries that need more scratch memory than that.
  int most_workers_ = 1;
  std::unique_ptr<GuardedRuns> guarded_;  // Null unless they are wanted.
};

}  // namespace glow::cpu
