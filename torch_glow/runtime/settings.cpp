#include "torch_glow/runtime/settings.h"

#include <atomic>

#include "torch_glow/runtime/mutex.h"

namespace glow {
namespace {

struct Store {
  Mutex mutex;
  SharedSettings value = std::make_shared<const Settings>();
};

// Never destroyed, since a daemon thread may still read it while the process exits.
Store& store() {
  static Store& instance = *new Store;
  return instance;
}

std::atomic<bool> inspecting = false;

}  // namespace

bool same_code(const Settings& a, const Settings& b) {
  if (&a == &b) return true;
  // The CPU's devices share one plan, but each GPU has its own.
  const bool may_use_gpus = a.backend == "CUDA" || a.backend == "Auto";
  if (may_use_gpus && a.available_devices != b.available_devices) return false;
  if (a.backend == "CUDA" && (a.num_devices != b.num_devices || a.saturate_host != b.saturate_host))
    return false;
#define GLOW_SAME(type, name, initial, keyed) &&(!(keyed) || a.name == b.name)
  return true GLOW_SETTINGS(GLOW_SAME);
#undef GLOW_SAME
}

SharedSettings current_settings() {
  const std::scoped_lock lock(store().mutex);
  return store().value;
}

void store_settings(Settings settings) {
  auto value = std::make_shared<const Settings>(std::move(settings));
  const std::scoped_lock lock(store().mutex);
  inspecting = asks_to_inspect(*value);
  store().value = std::move(value);
}

bool current_settings_ask_to_inspect() { return inspecting.load(std::memory_order_relaxed); }

}  // namespace glow
