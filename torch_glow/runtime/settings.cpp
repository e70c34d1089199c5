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

enum class Code : uint8_t { None, All, Gpus, Replicas };

bool may_compile(const Settings& settings, Code code) {
  const std::string_view backend = settings.backend;
  switch (code) {
    case Code::None: return false;
    case Code::Gpus: return backend == "CUDA" || backend == "Auto";
    case Code::Replicas: return backend == "CUDA";
    case Code::All: break;
  }
  return true;
}

}  // namespace

bool same_code(const Settings& a, const Settings& b) {
  if (&a == &b) return true;
#define GLOW_SAME(type, name, initial, code) &&(!may_compile(a, Code::code) || a.name == b.name)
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
