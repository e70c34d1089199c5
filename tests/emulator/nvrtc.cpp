// The real NVRTC, but that the "machine code" which it hands out is the PTX.
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "tests/emulator/stream.h"

namespace glow::emulator {
namespace {

void* library() {
  static const char* const chosen = std::getenv("GLOW_EMULATOR_NVRTC");
  static void* const opened = dlopen(chosen != nullptr ? chosen : GLOW_NVRTC, RTLD_LAZY);
  return opened;
}

template <typename... Arguments>
Status forward(const char* name, Arguments... arguments) {
  return reinterpret_cast<Status (*)(Arguments...)>(dlsym(library(), name))(arguments...);
}

}  // namespace

bool glow_emulator_has_nvrtc() { return library() != nullptr; }

// A version of its own keeps PTX and machine code apart in the disk cache.
GLOW_EXPORT Status nvrtcVersion(int* major, int* minor) {
  const Status status = forward("nvrtcVersion", major, minor);
  *major = -*major;
  return status;
}
GLOW_EXPORT Status nvrtcCreateProgram(Handle* program, const char* source, const char* name,
                                      int count, const char* const* headers,
                                      const char* const* names) {
  return forward("nvrtcCreateProgram", program, source, name, count, headers, names);
}
GLOW_EXPORT Status nvrtcCompileProgram(Handle program, int count, const char* const* options) {
  // Older versions refuse generic lambdas without it.
  if (std::count(options, options + count, std::string_view("-default-device")) == 0) return 6;
  return forward("nvrtcCompileProgram", program, count, options);
}
GLOW_EXPORT Status nvrtcGetProgramLogSize(Handle program, size_t* size) {
  return forward("nvrtcGetProgramLogSize", program, size);
}
GLOW_EXPORT Status nvrtcGetProgramLog(Handle program, char* log) {
  return forward("nvrtcGetProgramLog", program, log);
}
GLOW_EXPORT Status nvrtcGetCUBINSize(Handle program, size_t* size) {
  if (forward("nvrtcGetCUBINSize", program, size) != 0 || *size == 0) return 1;
  return forward("nvrtcGetPTXSize", program, size);
}
GLOW_EXPORT Status nvrtcGetCUBIN(Handle program, char* code) {
  return forward("nvrtcGetPTX", program, code);
}
GLOW_EXPORT Status nvrtcDestroyProgram(Handle* program) {
  return forward("nvrtcDestroyProgram", program);
}

}  // namespace glow::emulator
