#include "fusion/group.h"

#include <ATen/Context.h>
#include <ATen/record_function.h>

#include "fusion/devices.h"
#include "fusion/host.h"
#include "torch_glow/report/profile.h"
#include "torch_glow/runtime/counters.h"

namespace glow::fusion {
namespace {

// The groups that read a model's weights. PyTorch never frees a traced module's code, and Dynamo
// keeps a class's, so they cannot count on their own destruction to release what they packed.
struct Registry {
  Mutex mutex;
  std::vector<std::weak_ptr<Group>> groups;
};

// Made on loading, since a child of fork would wait for ever for a half-made local static.
Registry& registry = *new Registry;

// All that a call pays when nobody is looking.
bool is_inspected(const Plan& plan, const Settings& settings) {
  return asks_to_inspect(settings) || current_settings_ask_to_inspect() || plan.dumps_times ||
         Report::active != nullptr || Profiler::any_is_active() ||
         at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
}

}  // namespace

constinit Inspector::Maker Inspector::make = nullptr;

void warn_about_gradients() {
  TORCH_WARN_ONCE(
      "torch_glow leaves calls that need gradients to PyTorch. In gradient mode, TorchScript "
      "counts among them those that assign to part of an input or call Python. For inference, make "
      "them inside torch.no_grad() to get compiled code.");
}

bool Group::call(Inputs inputs, Outputs& outputs, bool dry, bool may_fall_back) {
  const auto leave = [&](const std::string& reason, bool is_error, const Fallback* pieces) {
    if (may_fall_back) fall_back(reason, is_error, pieces, inputs, outputs);
    return false;
  };
  const SharedSettings settings = body_->settings();
  if (!settings) return leave("fusion is off", false, nullptr);
  const auto give_up = [&](const std::string& reason, const Fallback* pieces = nullptr) {
    if (!body_->veto) return leave(reason, settings->strict || current_settings()->strict, pieces);
    // The user's own mistake raises here, and so costs no cut.
    leave(reason, false, nullptr);
    *body_->veto = true;
    return false;
  };
  if (const char* obstacle = thread_obstacle()) return give_up(obstacle);
  Operands operands(body_->sources.varying, inputs);
  if (const char* obstacle = operands.obstacle ? operands.obstacle : body_->frozen.obstacle)
    return give_up(obstacle);
  if (operands.needs_gradient) {
    warn_about_gradients();
    return give_up("a tensor needs gradients; use torch.no_grad()");
  }
  if (const char* obstacle = settle_device(operands, body_->frozen, *settings))
    return give_up(obstacle);
  operands.key.push_back(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
  operands.key.push_back(static_cast<int64_t>(at::globalContext().qEngine()));
  const auto route = cache_for(settings, operands)->route_for(operands);
  if (route->guard_fails) throw GuardFailed();
  if (route->is_cut) {
    if (may_fall_back) route->pieces->run(inputs, outputs);
    return false;
  }
  if (route->wanted) return leave(route->reason, false, route->pieces.get());
  if (!route->plan) return give_up(route->reason, route->pieces.get());

  const int threads = threads_per_call(*settings);
  const Plan& plan = *route->plan;
  if (const char* obstacle =
          is_inspected(plan, *settings)
              ? inspector_->run({plan, *settings, operands, inputs, threads, dry}, outputs)
              : plan.run(operands, threads, outputs, dry)) {
    return give_up(obstacle);
  }
  if (!dry) counters.compiled_runs.fetch_add(1, std::memory_order_relaxed);
  return true;
}

void Group::fall_back(const std::string& reason, bool is_error, const Fallback* pieces,
                      Inputs inputs, Outputs& outputs) {
  counters.fallback_runs.fetch_add(1, std::memory_order_relaxed);
  if (!pieces && Report::active && Report::active->is_new(body_.get())) {
    for (const Operator& node : body_->operators())
      Report::active->leftovers.push_back({node.kind, reason, node.source, node.module});
  }
  // PyTorch runs first even in strict mode, so that the user's own mistakes get its exception.
  (pieces && !is_error ? *pieces : body_->original()).run(inputs, outputs);
  TORCH_CHECK(!is_error, "torch_glow is in strict mode, and a group was not compiled: ", reason);
}

std::shared_ptr<PlanCache> Group::cache_for(const SharedSettings& settings,
                                            const Operands& operands) {
  std::unique_lock lock(mutex_);
  for (const auto& cache : caches_) {
    if (!cache->serves(*settings, operands)) continue;
    cache->pass_to(operands);
    return cache;
  }
  const bool is_listed = !caches_.empty();
  auto cache = caches_.emplace_back(std::make_shared<PlanCache>(*body_, settings, operands));
  lock.unlock();
  if (!operands.owner && operands.packed.empty()) return cache;
  if (!is_listed) {
    const std::scoped_lock listing(registry.mutex);
    registry.groups.push_back(weak_from_this());
  }
  forget_dead_modules(false);
  return cache;
}

void Group::forget_dead_modules(bool thorough) {
  // A cache may have held the last reference to a submodule, which has caches of its own.
  for (bool found = true; found;) {
    forget_dead_objects();
    // Freeing a tensor may take the GIL, so nothing is let go while a lock is held.
    std::vector<std::shared_ptr<Group>> groups;
    std::vector<std::shared_ptr<PlanCache>> dead;
    const std::unique_lock listing(registry.mutex, std::try_to_lock);
    if (!listing) return;
    std::erase_if(registry.groups, [&](const std::weak_ptr<Group>& weak) {
      const auto& group = groups.emplace_back(weak.lock());
      return !group || !group->take_dead_caches(dead, thorough);
    });
    found = !dead.empty();
  }
}

bool Group::take_dead_caches(std::vector<std::shared_ptr<PlanCache>>& dead, bool thorough) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return true;
  std::erase_if(caches_, [&](const auto& cache) {
    const bool is_dead = cache->outlived_module(thorough);
    if (is_dead) dead.push_back(cache);
    return is_dead;
  });
  return !caches_.empty();
}

}  // namespace glow::fusion
