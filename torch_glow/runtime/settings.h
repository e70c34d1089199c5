#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace glow {

// Type, name, default, and whether compiled code depends on it.
#define GLOW_SETTINGS(X)                                    \
  X(bool, fusion, false, false)                             \
  X(std::string, backend, "Auto", true)                     \
  X(int64_t, num_devices, 1, false)                         \
  X(std::vector<std::string>, blocklist, {}, true)          \
  X(bool, convert_to_fp16, false, true)                     \
  X(bool, convert_fused_to_fp16, false, true)               \
  X(bool, clip_fp16, false, true)                           \
  X(bool, strict, false, false)                             \
  X(int64_t, min_fusion_group_size, 0, false)               \
  X(int64_t, max_fusion_merge_size, 0, false)               \
  X(int64_t, fusion_start_index, -1, false)                 \
  X(int64_t, fusion_end_index, -1, false)                   \
  X(bool, print_jit_node_indices, false, false)             \
  X(bool, jit_vs_glow_compare, false, false)                \
  X(bool, accept_all_layout, false, false)                  \
  X(std::vector<std::string>, available_devices, {}, false) \
  X(bool, saturate_host, false, false)                      \
  X(bool, glow_tracing, false, false)                       \
  X(bool, dump_glow_dag, false, false)

struct Settings {
#define GLOW_FIELD(type, name, initial, keyed) type name = initial;
  GLOW_SETTINGS(GLOW_FIELD)
#undef GLOW_FIELD
};

using SharedSettings = std::shared_ptr<const Settings>;

// Whether what was compiled under `a` also serves under `b`.
bool same_code(const Settings& a, const Settings& b);

// The process-wide settings. A reader keeps the value that it got, whatever is stored later.
SharedSettings current_settings();
void store_settings(Settings settings);

// Whether they ask for more of a call than its results.
inline bool asks_to_inspect(const Settings& settings) {
  return settings.jit_vs_glow_compare || settings.glow_tracing || settings.dump_glow_dag;
}
// The same for the process-wide settings, without their lock.
bool current_settings_ask_to_inspect();

}  // namespace glow
