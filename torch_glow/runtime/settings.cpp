#include "torch_glow/runtime/settings.h"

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

}  // namespace

bool same_code(const Settings& a, const Settings& b) {
#define GLOW_SAME(type, name, initial, keyed) &&(!(keyed) || a.name == b.name)
  return &a == &b || (true GLOW_SETTINGS(GLOW_SAME));
#undef GLOW_SAME
}

SharedSettings current_settings() {
  const std::scoped_lock lock(store().mutex);
  return store().value;
}

void store_settings(Settings settings) {
  auto value = std::make_shared<const Settings>(std::move(settings));
  const std::scoped_lock lock(store().mutex);
  store().value = std::move(value);
}

}  // namespace glow
