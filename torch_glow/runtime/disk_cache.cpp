#include "torch_glow/runtime/disk_cache.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <tuple>
#include <vector>

#include "torch_glow/ir/error.h"
#include "torch_glow/ir/types.h"
#include "torch_glow/runtime/build_id.h"

namespace glow {
namespace {

namespace fs = std::filesystem;

// What a file takes on disk is a multiple of this.
constexpr int64_t kBlockBytes = 4096;
// The folder is trimmed each time this part of its bound has been written, so that few stores have
// to list it. No entry is larger.
constexpr int64_t kParts = 8;
// Has a byte for each block that any process has written since the folder was last trimmed.
constexpr const char* kLedger = "ledger";
constexpr std::string_view kSuffix = ".code";
// An entry's time of use is written again when it is this old.
constexpr time_t kStaleSeconds = 3600;

// An open file or folder that no other user can have written. Permissions are read from the
// descriptor, so nothing can be swapped in between the check and the use.
class PrivateFile {
 public:
  PrivateFile(int parent, const char* name, int flags)
      : descriptor_(
            openat(parent, name, flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, S_IRUSR | S_IWUSR)) {
    const mode_t kind = (flags & O_DIRECTORY) != 0 ? S_IFDIR : S_IFREG;
    is_private_ = descriptor_ >= 0 && fstat(descriptor_, &status) == 0 &&
                  (status.st_mode & (S_IFMT | S_IWGRP | S_IWOTH)) == kind &&
                  status.st_uid == geteuid();
  }
  PrivateFile(const PrivateFile&) = delete;
  PrivateFile& operator=(const PrivateFile&) = delete;
  ~PrivateFile() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  explicit operator bool() const { return is_private_; }
  int descriptor() const { return descriptor_; }
  bool write(std::string_view bytes) const {
    return is_private_ && ::write(descriptor_, bytes.data(), bytes.size()) == std::ssize(bytes);
  }

  struct stat status{};

 private:
  int descriptor_;
  bool is_private_;
};

fs::path root_from_environment() {
  const auto variable = [](const char* name) {
    const char* value = secure_getenv(name);
    return fs::path(value != nullptr ? value : "");
  };
  if (fs::path chosen = variable("TORCH_GLOW_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const fs::path caches = variable("XDG_CACHE_HOME"); caches.is_absolute()) {
    return caches / "torch_glow";
  }
  const fs::path home = variable("HOME");
  return home.is_absolute() ? home / ".cache" / "torch_glow" : fs::path();
}

void make_folders(const fs::path& path) {
  if (mkdir(path.c_str(), S_IRWXU) == 0 || errno != ENOENT || !path.has_parent_path()) return;
  make_folders(path.parent_path());
  mkdir(path.c_str(), S_IRWXU);
}

// A file holds its heading, the bytes, and a checksum of both. The heading has the whole key, so
// two keys with one file name only push each other out.
std::string heading_of(std::string_view key) { return text(build_id(), key.size(), ' ', key); }

std::string name_of(std::string_view heading) {
  return text(std::hash<std::string_view>()(heading), kSuffix);
}

std::string checksum_of(std::string_view bytes) {
  const size_t sum = std::hash<std::string_view>()(bytes);
  return {reinterpret_cast<const char*>(&sum), sizeof(sum)};
}

// Removes the oldest entries, and with them whatever a process that was killed left half written.
void trim(const PrivateFile& folder, int64_t most_bytes) {
  const auto close_listing = [](DIR* listing) { closedir(listing); };
  const std::unique_ptr<DIR, decltype(close_listing)> listing(
      fdopendir(openat(folder.descriptor(), ".", O_RDONLY | O_CLOEXEC)));
  if (!listing) return;
  std::vector<std::tuple<time_t, int64_t, int64_t, std::string>> files;
  while (const dirent* entry = readdir(listing.get())) {
    struct stat status{};
    if (std::string_view(entry->d_name).ends_with(kSuffix) &&
        fstatat(folder.descriptor(), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0) {
      files.emplace_back(status.st_mtim.tv_sec, status.st_mtim.tv_nsec, status.st_size,
                         entry->d_name);
    }
  }
  std::ranges::sort(files, std::greater<>());
  for (const auto& [seconds, nanoseconds, bytes, name] : files) {
    most_bytes -= round_up(bytes, kBlockBytes);
    if (most_bytes < 0) unlinkat(folder.descriptor(), name.c_str(), 0);
  }
}

// Returns false if the bytes could not be put on the ledger, and so must not be written.
bool make_room(const PrivateFile& folder, int64_t bytes, int64_t most_bytes) {
  const int64_t part = most_bytes / kParts, blocks = ceil_div(bytes, kBlockBytes);
  if (bytes > part) return false;
  const auto enter = [&] {
    const PrivateFile ledger(folder.descriptor(), kLedger, O_WRONLY | O_APPEND | O_CREAT);
    return (ledger.status.st_size + blocks) * kBlockBytes <= part &&
           ledger.write(std::string(blocks, '.'));
  };
  if (enter()) return true;
  // Whoever removes the ledger does the trimming.
  if (unlinkat(folder.descriptor(), kLedger, 0) == 0) trim(folder, most_bytes - part);
  return enter();
}

}  // namespace

DiskCache::DiskCache() : DiskCache(root_from_environment()) {}

DiskCache::DiskCache(const fs::path& root, int64_t most_bytes) : most_bytes_(most_bytes) {
  if (!root.empty() && !build_id().empty()) folder_ = root / text("user-", geteuid());
}

std::optional<std::string> DiskCache::load(std::string_view key) const {
  const PrivateFile folder(AT_FDCWD, folder_.c_str(), O_RDONLY | O_DIRECTORY);
  if (!folder) return std::nullopt;
  const std::string heading = heading_of(key);
  const PrivateFile file(folder.descriptor(), name_of(heading).c_str(), O_RDONLY);
  const int64_t size = file.status.st_size, checked = size - int64_t{sizeof(size_t)};
  if (!file || checked < std::ssize(heading) || size > most_bytes_) return std::nullopt;

  std::string content(size, '\0');
  if (read(file.descriptor(), content.data(), size) != size || !content.starts_with(heading) ||
      !content.ends_with(checksum_of(std::string_view(content).substr(0, checked)))) {
    return std::nullopt;
  }
  if (time(nullptr) - file.status.st_mtime > kStaleSeconds) futimens(file.descriptor(), nullptr);
  return content.substr(heading.size(), checked - heading.size());
}

void DiskCache::store(std::string_view key, std::string_view bytes) const {
  make_folders(folder_);
  const PrivateFile folder(AT_FDCWD, folder_.c_str(), O_RDONLY | O_DIRECTORY);
  std::string content = heading_of(key);
  const std::string name = name_of(content);
  content += bytes;
  content += checksum_of(content);
  if (!folder || !make_room(folder, std::ssize(content), most_bytes_)) return;

  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  const std::string draft = text(gettid(), '-', now.count(), '-', name);
  const int at = folder.descriptor();
  if (!PrivateFile(at, draft.c_str(), O_WRONLY | O_CREAT | O_EXCL).write(content) ||
      renameat(at, draft.c_str(), at, name.c_str()) != 0) {
    unlinkat(at, draft.c_str(), 0);
  }
}

}  // namespace glow
