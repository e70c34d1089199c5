#include "torch_glow/report/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <fstream>

#include "torch_glow/ir/error.h"
#include "torch_glow/runtime/mutex.h"

namespace glow {
namespace {

namespace fs = std::filesystem;

// Chrome's viewer loads no more.
constexpr uintmax_t kMostTraceBytes = 256 << 20;
constexpr std::string_view kTraceStart = "{\"traceEvents\": [\n", kTraceEnd = "\n]}\n";

struct Trace {
  Mutex mutex;
  fs::path path;  // The last that this process wrote. Any other may be a dead process's.
};

// Made on loading, since a child of fork would wait for ever for a half-made local static.
Trace& trace = *new Trace;

void finish(std::ofstream& file, const fs::path& path) {
  file.close();
  if (!file) throw std::system_error(errno, std::generic_category(), path.string());
}

void write_in_place(const fs::path& path, std::string_view contents) {
  std::ofstream file(path, std::ios::binary);
  file << contents;
  finish(file, path);
}

// Returns 0 or an errno. Some file systems only report a full disk when they are synchronised.
int write_and_close(int file, std::string_view contents) {
  int error = 0;
  while (!contents.empty() && error == 0) {
    const ssize_t written = write(file, contents.data(), contents.size());
    if (written >= 0) contents.remove_prefix(written);
    if (written < 0 && errno != EINTR) error = errno;
  }
  if (error == 0 && fsync(file) != 0 && errno != EINVAL) error = errno;
  return close(file) != 0 && error == 0 ? errno : error;
}

// Returns 0 or an errno. `mode` is that of the file at `target`, if there is one.
int write_and_rename(const fs::path& target, std::optional<mode_t> mode,
                     std::string_view contents) {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  const fs::path draft = target.parent_path() / text(".saving-", gettid(), '-', now.count());
  const int file =
      open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode.value_or(0666));
  if (file < 0) return errno;
  if (mode) fchmod(file, *mode);  // The umask has had its say.
  int error = write_and_close(file, contents);
  if (error == 0 && rename(draft.c_str(), target.c_str()) != 0) error = errno;
  if (error != 0) unlink(draft.c_str());
  return error;
}

}  // namespace

fs::path debug_folder() {
  const char* chosen = std::getenv("TORCH_GLOW_DEBUG_DIR");
  return fs::absolute(chosen != nullptr && *chosen != '\0' ? chosen : "torch_glow_debug");
}

void write_file(const fs::path& path, std::string_view contents) {
  fs::create_directories(path.parent_path());
  write_in_place(path, contents);
}

void replace_file(const fs::path& path, std::string_view contents) {
  std::error_code is_missing;
  const fs::path target = fs::weakly_canonical(path, is_missing);
  struct stat old{};
  const bool exists = lstat(target.c_str(), &old) == 0;
  if (!target.has_filename() ||
      (exists && (!S_ISREG(old.st_mode) || access(target.c_str(), W_OK) != 0)))
    return write_in_place(path, contents);
  const int error = write_and_rename(
      target, exists ? std::optional(old.st_mode & ACCESSPERMS) : std::nullopt, contents);
  // The folder is read-only or sticky, or the file is mounted by itself, as in a container.
  if (error == EACCES || error == EROFS || error == EPERM || error == EBUSY)
    return write_in_place(path, contents);
  if (error != 0) throw std::system_error(error, std::generic_category(), path.string());
}

void add_to_trace(const TimedCall& call) {
  const std::string events = to_trace_events(call);
  const fs::path path = debug_folder() / text("trace-", getpid(), ".json");
  const std::scoped_lock lock(trace.mutex);
  std::error_code is_missing;
  const uintmax_t size = fs::file_size(path, is_missing);
  if (path != trace.path || is_missing || size < kTraceStart.size() + kTraceEnd.size()) {
    write_file(path, text(kTraceStart, events, kTraceEnd));
    trace.path = path;
    return;
  }
  if (size > kMostTraceBytes)
    throw std::runtime_error(text(path.string(), " is full. Move it to start another"));
  std::ofstream file(path, std::ios::binary | std::ios::in);
  file.seekp(static_cast<std::streamoff>(size - kTraceEnd.size())) << ",\n" << events << kTraceEnd;
  finish(file, path);
}

}  // namespace glow
