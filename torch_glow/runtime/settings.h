#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace glow {

// Type, name, default, and which compiled code depends on it: None, All, that for Gpus, or that for
// the Replicas among which the CUDA backend shares out CPU tensors. The CPU's devices share a plan.
#define GLOW_SETTINGS(X)                                   \
  X(bool, fusion, false, None)                             \
  X(std::string, backend, "Auto", All)                     \
  X(int64_t, num_devices, 1, Replicas)                     \
  X(std::vector<std::string>, blocklist, {}, All)          \
  X(bool, convert_to_fp16, false, All)                     \
  X(bool, convert_fused_to_fp16, false, All)               \
  X(bool, clip_fp16, false, All)                           \
  X(bool, strict, false, None)                             \
  X(int64_t, min_fusion_group_size, 0, None)               \
  X(int64_t, max_fusion_merge_size, 0, None)               \
  X(int64_t, fusion_start_index, -1, None)                 \
  X(int64_t, fusion_end_index, -1, None)                   \
  X(bool, print_jit_node_indices, false, None)             \
  X(bool, jit_vs_glow_compare, false, None)                \
  X(bool, accept_all_layout, false, None)                  \
  X(std::vector<std::string>, available_devices, {}, Gpus) \
  X(bool, saturate_host, false, Replicas)                  \
  X(bool, glow_tracing, false, None)                       \
  X(bool, dump_glow_dag, false, None)

struct Settings {
#define GLOW_FIELD(type, name, initial, ...) type name = initial;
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
