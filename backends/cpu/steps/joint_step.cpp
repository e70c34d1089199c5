// The parts of a Concat as one step. They take turns, a stretch at a time, so that parts which
// share cache lines, such as the borders and the middle of a row, find them in the cache.
#include "backends/cpu/steps/step.h"

namespace glow::cpu {
namespace {

// About 64 KB of copying.
constexpr int64_t kCyclesPerTurn = 4096;
// A part with less work for each turn, such as a corner, takes longer to start, and is run at once.
constexpr int64_t kLeastCyclesInTurn = 64;

class JointStep final : public Step {
 public:
  JointStep(std::span<const Kernel> kernels, const StepContext& context) {
    for (size_t first_slot = 0; const Kernel& kernel : kernels) {
      const Part& part = parts_.emplace_back(Part{make_loop_step(kernel, context), first_slot});
      first_slot += kernel.slots.size();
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
