#include "torch_glow/report/files.h"

#include <unistd.h>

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

}  // namespace

fs::path debug_folder() {
  const char* chosen = std::getenv("TORCH_GLOW_DEBUG_DIR");
  return fs::absolute(chosen != nullptr && *chosen != '\0' ? chosen : "torch_glow_debug");
}

void write_file(const fs::path& path, std::string_view contents) {
  fs::create_directories(path.parent_path());
  std::ofstream file(path, std::ios::binary);
  file << contents;
  finish(file, path);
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
