// The parts of a Concat as one step. They take turns, a stretch at a time, so that parts which
// share cache lines, such as the borders and the middle of a row, find them in the cache.
#include "backends/cpu/steps/step.h"
#include "torch_glow/kernels/row_edges.h"

namespace glow::cpu {
namespace {

// About 64 KB of copying.
constexpr int64_t kCyclesPerTurn = 4096;
// A part with less work for each turn, such as a corner, takes longer to start, and is run at once.
constexpr int64_t kLeastCyclesInTurn = 64;

// A kernel, and where its slots start among those of all.
struct Placed {
  Kernel kernel;
  size_t first_slot = 0;
};

Body with_slots_from(Body body, size_t first) {
  for (Instr& instr : body.instrs) {
    if (instr.kind == Instr::Kind::Load) instr.slot += static_cast<int32_t>(first);
  }
  for (Store& store : body.stores) store.slot += static_cast<int32_t>(first);
  return body;
}

// A narrow part on either side of a wide one is written in that one's loop, where its stores
// overlap the wait for memory.
std::vector<Placed> with_edges_joined(std::span<const Kernel> kernels) {
  std::vector<Placed> parts;
  bool is_open = false;  // Whether the last part can take another.
  for (size_t first_slot = 0; const Kernel& kernel : kernels) {
    std::optional<Body> joined;
    if (is_open && !kernel.in_place) {
      Body& last = parts.back().kernel.body;
      const Body next = with_slots_from(kernel.body, first_slot - parts.back().first_slot);
      joined = with_edge(last, next);
      // After the edge before a row, there may be one behind it.
      is_open = !joined;
      if (!joined) joined = with_edge(next, last);
      if (joined) last = *joined;
    }
    if (!joined) {
      parts.push_back({kernel, first_slot});
      is_open = !kernel.in_place && kernel.body.inner.empty();
    }
    first_slot += kernel.slots.size();
  }
  return parts;
}

class JointStep final : public Step {
 public:
  JointStep(std::span<const Kernel> kernels, const StepContext& context) {
    for (const auto& [kernel, first_slot] : with_edges_joined(kernels)) {
      const Part& part = parts_.emplace_back(Part{make_loop_step(kernel, context), first_slot});
      cycles += part.step->cycles;
      scratch_bytes = std::max(scratch_bytes, part.step->scratch_bytes);
    }
    // The largest part fetches the shared lines in a stream, which a border would miss one by one.
    std::ranges::stable_sort(parts_, std::greater<>(),
                             [](const Part& part) { return part.step->cycles; });
  }

  void run(const Worker& worker) const override {
    const auto turns = static_cast<int>(std::clamp<int64_t>(
        cycles / worker.size / kCyclesPerTurn / ceil_div(std::ssize(parts_), 16), 1, 1024));
    const auto small = std::ranges::find_if(parts_, [&](const Part& part) {
      return turns > 1 && part.step->cycles < kLeastCyclesInTurn * worker.size * turns;
    });
    Worker turn = worker;
    turn.size *= turns;
    for (turn.rank = worker.rank * turns; turn.rank < (worker.rank + 1) * turns; ++turn.rank) {
      for (const Part& part : std::span(parts_.begin(), small)) part.run(turn);
    }
    for (const Part& part : std::span(small, parts_.end())) part.run(worker);
  }

 private:
  struct Part {
    std::unique_ptr<Step> step;
    size_t first_slot = 0;

    void run(Worker worker) const {
      worker.slots += first_slot;
      step->run(worker);
    }
  };
  std::vector<Part> parts_;
};

}  // namespace

std::unique_ptr<Step> make_joint_step(std::span<const Kernel> kernels, const StepContext& context) {
  return std::make_unique<JointStep>(kernels, context);
}

}  // namespace glow::cpu
