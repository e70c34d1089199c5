#include "fusion/script/activation.h"

#include <ATen/core/grad_mode.h>
#include <torch/csrc/jit/passes/pass_manager.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/runtime/logging.h>

#include <algorithm>

#include "fusion/group.h"
#include "fusion/script/pass.h"

namespace glow::fusion {
namespace {

thread_local bool saw_inference_graph = false;

// Freezing leaves a module without its `training` attribute.
bool is_frozen(const jit::Graph& graph) {
  if (graph.inputs().empty()) return false;
  const auto type = graph.inputs()[0]->type()->cast<c10::ClassType>();
  return type && type->is_module() && !type->hasAttribute("training");
}

void run_pass(std::shared_ptr<jit::Graph>& graph) {
  const SharedSettings settings = current_settings();
  if (!settings->fusion) return;
  const bool differentiated =
      at::GradMode::is_enabled() && std::ranges::any_of(graph->inputs(), [](jit::Value* input) {
        return is_tensor(input) && input->type()->requires_grad();
      });
  saw_inference_graph = !differentiated;
  // A group would keep these scraps apart, and then they give a grad_fn even where none is due.
  if (differentiated) return;
  fuse(graph, {.settings = settings, .frozen = is_frozen(*graph)});
}

// The executor shows a graph that needs gradients to no pass, or only in scraps. The one sign of
// such a call is that it counts a new plan when the pass has not seen a whole graph.
class GradientWatch final : public jit::logging::LoggerBase {
 public:
  jit::logging::LoggerBase* next = nullptr;

  void addStatValue(const std::string& name, int64_t value) override {
    if (name == jit::logging::runtime_counters::EXECUTION_PLAN_CACHE_MISS &&
        !std::exchange(saw_inference_graph, false) && at::GradMode::is_enabled()) {
      warn_about_gradients();
    }
    next->addStatValue(name, value);
  }
};

struct Hooks {
  bool profiling_executor, profiling_mode;
};

}  // namespace

void apply_settings(Settings settings) {
  static std::optional<Hooks> hooks;
  static GradientWatch& watch = *new GradientWatch;
  if (settings.fusion && !hooks) {
    // PyTorch's own fuser takes nodes before a post-pass would see them. The pass is never removed,
    // since other threads go through PyTorch's list without a lock.
    [[maybe_unused]] static const jit::GraphPassNameType pass = jit::registerPrePass(run_pass);
    // Only the legacy executor runs custom passes before a graph's first call.
    hooks = {jit::getExecutorMode().exchange(false), jit::getProfilingMode().exchange(false)};
    watch.next = jit::logging::getLogger();
    jit::logging::setLogger(&watch);
  } else if (!settings.fusion && hooks) {
    if (jit::logging::getLogger() == &watch) jit::logging::setLogger(watch.next);
    jit::getExecutorMode() = hooks->profiling_executor;
    jit::getProfilingMode() = hooks->profiling_mode;
    hooks.reset();
  }
  store_settings(std::move(settings));
}

}  // namespace glow::fusion
