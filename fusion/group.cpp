#include "fusion/group.h"

#include <ATen/Context.h>
#include <torch/csrc/jit/runtime/custom_operator.h>

#include "fusion/backends.h"
#include "fusion/devices.h"
#include "fusion/guard.h"
#include "fusion/host.h"
#include "torch_glow/runtime/counters.h"

namespace glow::fusion {
namespace {

// The groups that read module attributes. PyTorch never frees a traced module's code, so they
// cannot count on their own destruction to release what they packed for a module.
struct Registry {
  Mutex mutex;
  std::vector<std::weak_ptr<Group>> groups;
};

// Made on loading, since a child of fork would wait for ever for a half-made local static.
Registry& registry = *new Registry;

void interpret(const Interpreted& code, Inputs inputs, Outputs& outputs) {
  jit::Stack stack;
  for (const IValue* input : inputs) stack.push_back(*input);
  code.run(stack);
  for (IValue& output : stack) outputs.push_back(std::move(output).toTensor());
}

// Loose enough for sums in another order and for half types, and tight enough for a wrong kernel.
bool nearly_equal(const at::Tensor& ours, const at::Tensor& theirs) {
  if (ours.sizes() != theirs.sizes() || ours.scalar_type() != theirs.scalar_type()) return false;
  if (ours.is_quantized()) {
    // Eager's own loops round ties differently.
    return ours.int_repr().to(at::kFloat).allclose(theirs.int_repr().to(at::kFloat), 0, 1);
  }
  if (!ours.is_floating_point() || ours.numel() == 0) return ours.equal(theirs);
  const double tolerance = ours.itemsize() == 2 ? 2e-2 : 1e-4;
  const double scale = theirs.nan_to_num(0, 0, 0).abs().max().item<double>();
  return ours.allclose(theirs, tolerance, tolerance * scale, true);
}

jit::Operation make_operation(const jit::Node* node) {
  return [group = std::make_shared<Group>(node)](jit::Stack& stack) {
    c10::SmallVector<const IValue*, 16> inputs;
    for (const IValue& input : jit::last(stack, group->input_count())) inputs.push_back(&input);
    Outputs outputs;
    group->run({inputs.data(), inputs.size()}, outputs);
    jit::drop(stack, inputs.size());
    for (at::Tensor& output : outputs) stack.emplace_back(std::move(output));
  };
}

// A group may write to its inputs and return views of them, so it is not a pure function.
const jit::RegisterOperators group_operator({jit::Operator(kFusionGroup, make_operation,
                                                           c10::AliasAnalysisKind::CONSERVATIVE)});

}  // namespace

void warn_about_gradients() {
  TORCH_WARN_ONCE(
      "torch_glow leaves calls that need gradients to PyTorch. For inference, make them inside "
      "torch.no_grad() to get compiled code.");
}

void Group::run(Inputs inputs, Outputs& outputs, bool dry) {
  if (body_.context.pinned) return run(body_.context.pinned, inputs, outputs, dry);
  const SharedSettings settings = current_settings();
  if (!settings->fusion) return fall_back("fusion is off", false, nullptr, inputs, outputs);
  run(settings, inputs, outputs, dry);
}

void Group::run(const SharedSettings& settings, Inputs inputs, Outputs& outputs, bool dry) {
  if (const char* obstacle = thread_obstacle()) {
    return fall_back(obstacle, true, nullptr, inputs, outputs);
  }
  Operands operands(body_.sources.varying, inputs);
  if (const char* obstacle = operands.obstacle ? operands.obstacle : body_.frozen.obstacle) {
    return fall_back(obstacle, true, nullptr, inputs, outputs);
  }
  if (operands.needs_gradient) {
    warn_about_gradients();
    return fall_back("a tensor needs gradients; use torch.no_grad()", true, nullptr, inputs,
                     outputs);
  }
  if (const char* obstacle = settle_device(operands, body_.frozen, *settings)) {
    return fall_back(obstacle, true, nullptr, inputs, outputs);
  }
  operands.key.push_back(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
  operands.key.push_back(static_cast<int64_t>(at::globalContext().qEngine()));
  const auto route = cache_for(settings, operands)->route_for(operands);
  if (route->guard_fails) throw GuardFailed();
  if (!route->plan) {
    return fall_back(route->reason, !route->wanted, route->pieces.get(), inputs, outputs);
  }

  const bool compare = settings->jit_vs_glow_compare;
  const int threads = threads_per_call(settings->num_devices);
  const auto extent = dry       ? Plan::Extent::Prepare
                      : compare ? Plan::Extent::Outputs
                                : Plan::Extent::All;
  if (const char* obstacle = route->plan->run(operands, threads, outputs, extent)) {
    return fall_back(obstacle, true, nullptr, inputs, outputs);
  }
  if (dry) return;
  counters.compiled_runs.fetch_add(1, std::memory_order_relaxed);
  if (compare) compare_with_pytorch(inputs, outputs);
  if (Report::active && Report::active->is_new(this)) {
    Report::active->groups.push_back(
        route->plan->describe(backend_name(*settings, placement_of(operands))));
  }
}

void Group::compare_with_pytorch(Inputs inputs, const Outputs& outputs) {
  Outputs expected;
  interpret(original(), inputs, expected);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (nearly_equal(outputs[i], expected[i])) continue;
    TORCH_WARN("torch_glow: output ", i, " of this group differs from PyTorch's:\n", *body_.graph);
  }
}

void Group::fall_back(const std::string& reason, bool is_unwanted, const Interpreted* pieces,
                      Inputs inputs, Outputs& outputs) {
  counters.fallback_runs.fetch_add(1, std::memory_order_relaxed);
  if (!pieces && Report::active && Report::active->is_new(&body_)) {
    for_each_node(body_.graph->block(), [&](const jit::Node* node) {
      if (!is_tensor_operator(node)) return;
      Report::active->leftovers.push_back({operator_name(node), reason, source_line(node)});
    });
  }
  const SharedSettings& pinned = body_.context.pinned;
  const bool is_error = is_unwanted && ((pinned && pinned->strict) || current_settings()->strict);
  // PyTorch runs first even in strict mode, so that the user's own mistakes get its exception.
  interpret(pieces && !is_error ? *pieces : original(), inputs, outputs);
  TORCH_CHECK(!is_error, "torch_glow is in strict mode, and a group was not compiled: ", reason);
}

const Interpreted& Group::original() {
  const std::scoped_lock lock(original_mutex_);
  if (!original_) original_.emplace(body_.graph, std::vector<Leftover>());
  return *original_;
}

std::shared_ptr<PlanCache> Group::cache_for(const SharedSettings& settings,
                                            const Operands& operands) {
  std::unique_lock lock(mutex_);
  for (const auto& cache : caches_) {
    if (cache->serves(*settings, operands)) return cache;
  }
  const bool is_listed = !caches_.empty();
  auto cache = caches_.emplace_back(std::make_shared<PlanCache>(body_, settings, operands));
  lock.unlock();
  if (!operands.module && operands.packed.empty()) return cache;
  if (!is_listed) {
    const std::scoped_lock listing(registry.mutex);
    registry.groups.push_back(weak_from_this());
  }
  forget_dead_modules();
  return cache;
}

void Group::forget_dead_modules() {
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
      return !group || !group->take_dead_caches(dead);
    });
    found = !dead.empty();
  }
}

bool Group::take_dead_caches(std::vector<std::shared_ptr<PlanCache>>& dead) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return true;
  std::erase_if(caches_, [&](const auto& cache) {
    const bool is_dead = cache->outlived_module();
    if (is_dead) dead.push_back(cache);
    return is_dead;
  });
  return !caches_.empty();
}

}  // namespace glow::fusion
