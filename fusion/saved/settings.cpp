#include "fusion/saved/settings.h"

#include <algorithm>

#include "fusion/checks.h"

namespace glow::fusion {
namespace {

bool travels(std::string_view setting) {
  constexpr std::string_view kOfProcess[] = {
      "fusion",       "available_devices", "print_jit_node_indices", "jit_vs_glow_compare",
      "glow_tracing", "dump_glow_dag"};
  return std::ranges::find(kOfProcess, setting) == std::end(kOfProcess);
}

template <typename T>
void read_setting(const Record& saved, const char* name, const T& initial, T& value) {
  if (!travels(name)) return;
  const auto found = saved.find(name);
  try {
    value = found == saved.end() ? initial : found->value().to<T>();
  } catch (const c10::Error&) {
    TORCH_CHECK(false, "This lowered module's setting ", name, " has a value of the wrong type");
  }
}

}  // namespace

Record saved_settings(const Settings& settings) {
  Record saved = new_record();
#define GLOW_SAVE(type, name, ...) \
  if (travels(#name)) saved.insert(#name, settings.name);
  GLOW_SETTINGS(GLOW_SAVE)
#undef GLOW_SAVE
  return saved;
}

Settings loaded_settings(const Record& saved) {
  const Settings initial;
  Settings settings = *current_settings();
#define GLOW_LOAD(type, name, ...) read_setting(saved, #name, initial.name, settings.name);
  GLOW_SETTINGS(GLOW_LOAD)
#undef GLOW_LOAD
  return settings;
}

Settings usable_settings(const Settings& loaded) {
  try {
    // It does no harm to list an operator that this process does not have.
    return checked_settings(loaded, {.blocklist = loaded.blocklist});
  } catch (const std::invalid_argument& error) {
    TORCH_CHECK(false, "This lowered module was saved with settings that cannot be used here. ",
                error.what());
  }
}

}  // namespace glow::fusion
