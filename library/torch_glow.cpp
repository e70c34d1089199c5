#include "library/torch_glow.h"

#include "fusion/checks.h"
#include "fusion/saved/module.h"
#include "fusion/script/activation.h"
#include "torch_glow/runtime/counters.h"
#include "torch_glow/runtime/mutex.h"

namespace torch_glow {
namespace {

// Never destroyed, since a ScopedSettings may be a global.
glow::Mutex& changing = *new glow::Mutex;

// Applies the settings that `change` makes of the current ones, and returns those.
template <typename Change>
Settings replace_settings(const Change& change) {
  const std::scoped_lock lock(changing);
  Settings before = get_settings();
  glow::fusion::apply_settings(change(before));
  return before;
}

Settings exchange_settings(Settings wanted) {
  wanted = glow::fusion::checked_settings(std::move(wanted), get_settings());
  return replace_settings([&](const Settings&) { return wanted; });
}

void set_fusion(bool on) {
  replace_settings([&](Settings settings) {
    settings.fusion = on;
    return settings;
  });
}

}  // namespace

Settings get_settings() { return *glow::current_settings(); }

void set_settings(Settings settings) { exchange_settings(std::move(settings)); }

void enable_fusion() { set_fusion(true); }

void disable_fusion() { set_fusion(false); }

ScopedSettings::ScopedSettings(Settings settings)
    : before_(exchange_settings(std::move(settings))) {}

ScopedSettings::~ScopedSettings() {
  replace_settings([&](const Settings&) { return std::move(before_); });
}

torch::jit::Module lower(const torch::jit::Module& module, Settings settings) {
  return glow::fusion::lower(module,
                             glow::fusion::checked_settings(std::move(settings), get_settings()));
}

std::map<std::string, int64_t> stats() {
#define GLOW_STAT(name) {#name, glow::counters.name.load()},
  return {GLOW_COUNTERS(GLOW_STAT)};
#undef GLOW_STAT
}

}  // namespace torch_glow
