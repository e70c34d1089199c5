// Workers divide the bags.
#include "backends/cpu/steps/bag_step.h"

#include "backends/cpu/codegen/bag_function.h"

namespace glow::cpu {
namespace {

// What it takes to find a row, beside a cycle for each four of its columns.
constexpr int64_t kRowCycles = 10;

class BagStep final : public Step {
 public:
  BagStep(const Kernel& kernel, Jit& jit)
      : table_(kernel.operands[0]),
        places_(kernel.operands[1].type.shape[0]),
        bags_(kernel.operands[2].type.shape[0]),
        result_slot_(kernel.result.value().slot),
        spec_{*kernel.anchor.value().as<op::BagSum>(), table_.type.dtype, table_.type.shape[1],
              kernel.operands.size() > 3},
        function_(bag_function(jit, spec_)) {
    cycles = (places_ + bags_) * (kRowCycles + kernel.anchor.value().type.shape[1] / 4);
    most_shares = bags_;
  }

  void run(const Worker& worker) const override {
    const Range mine = worker.share(bags_);
    std::byte* const* slots = worker.slots;
    bool strayed = false;
    function_({slots[0], slots[1], slots[2], spec_.weighted ? slots[3] : nullptr,
               slots[result_slot_], table_.type.shape[0],
               table_.strides.value()[0] * size_of(spec_.table), places_, bags_, mine.begin,
               mine.end, &strayed});
    if (strayed && worker.strayed != nullptr) *worker.strayed = true;
  }

 private:
  Access table_;
  int64_t places_, bags_;
  int32_t result_slot_;
  BagSpec spec_;
  Function<BagArguments> function_;
};

}  // namespace

std::unique_ptr<Step> make_bag_step(const Kernel& kernel, const StepContext& context) {
  return std::make_unique<BagStep>(kernel, context.jit);
}

}  // namespace glow::cpu
