#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace glow {

// A call that we do not compile. PyTorch runs it instead, and raises its own exception if the cause
// was the user's mistake. The message is the reason that users read.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A bug of ours. It is never answered with a fallback.
struct InternalError : std::logic_error {
  using std::logic_error::logic_error;
};

template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  out.exceptions(std::ios::badbit);  // A failed allocation would otherwise cut a cache key short.
  (out << ... << parts);
  return out.str();
}

template <typename... Parts>
[[noreturn]] void decline(const Parts&... parts) {
  throw Unsupported(text(parts...));
}

template <typename... Parts>
void decline_unless(bool condition, const Parts&... parts) {
  if (!condition) decline(parts...);
}

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw InternalError(text("torch_glow has a bug, please report it: ", parts...));
}

template <typename... Parts>
void ensure(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

}  // namespace glow
