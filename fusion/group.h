// One call of a group, from whichever front end.
#pragma once

#include <memory>

#include "fusion/inspector.h"
#include "fusion/plan_cache.h"
#include "torch_glow/runtime/mutex.h"

namespace glow::fusion {

// Runs compiled code when it can, and the original nodes otherwise. Any number of threads may call
// it, none of them holding the GIL.
class Group : public std::enable_shared_from_this<Group> {
 public:
  explicit Group(std::unique_ptr<const Body> body) : body_(std::move(body)) {}

  // If `dry`, compiled code is only made ready, and the outputs' elements are unset.
  void run(Inputs inputs, Outputs& outputs, bool dry = false) { call(inputs, outputs, dry, true); }
  // Returns false unless one plan can run the whole call. It has then written to no input, and
  // neither has it if a guard fails.
  bool run_if_compiled(Inputs inputs, Outputs& outputs) {
    return call(inputs, outputs, false, false);
  }

  // Frees what all groups hold for modules that have been dropped, the weights included. It never
  // waits: what another thread is using is left for the next time.
  static void forget_dead_modules(bool thorough);

 private:
  // Returns whether one plan ran it.
  bool call(Inputs inputs, Outputs& outputs, bool dry, bool may_fall_back);
  void fall_back(const std::string& reason, bool is_error, const Fallback* pieces, Inputs inputs,
                 Outputs& outputs);
  std::shared_ptr<PlanCache> cache_for(const SharedSettings& settings, const Operands& operands);
  // Moves the caches of dropped modules to `dead`. Returns whether any cache may be left.
  bool take_dead_caches(std::vector<std::shared_ptr<PlanCache>>& dead, bool thorough);

  const std::unique_ptr<const Body> body_;
  const std::unique_ptr<Inspector> inspector_ = Inspector::make(*body_);
  Mutex mutex_;
  std::vector<std::shared_ptr<PlanCache>> caches_;
};

// Tells the user about torch.no_grad, once in a process.
void warn_about_gradients();

}  // namespace glow::fusion
