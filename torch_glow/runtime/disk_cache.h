// Machine code, kept from one process to the next.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace glow {

// Bytes by key, for any number of threads and processes. An entry is found only by the build of
// torch_glow that stored it, so a key need not say which generator made the code. Nothing here
// reports a fault: a cache that is damaged, full, read-only or open to other users just misses.
class DiskCache {
 public:
  static constexpr int64_t kMostBytes = 256 << 20;

  // In TORCH_GLOW_CACHE_DIR, or else in torch_glow under XDG_CACHE_HOME or ~/.cache.
  DiskCache();
  // The entries that were used longest ago make way for new ones.
  explicit DiskCache(const std::filesystem::path& root, int64_t most_bytes = kMostBytes);

  std::optional<std::string> load(std::string_view key) const;
  void store(std::string_view key, std::string_view bytes) const;

  // The user's own folder under the root, which holds the entries. Empty if there is no root.
  const std::filesystem::path& folder() const { return folder_; }

 private:
  std::filesystem::path folder_;
  int64_t most_bytes_;
};

}  // namespace glow
