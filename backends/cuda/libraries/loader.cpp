#include "backends/cuda/libraries/loader.h"

#include <dlfcn.h>

#include <cstdlib>
#include <initializer_list>
#include <string>

#include "torch_glow/ir/error.h"

namespace glow::cuda {
namespace {

void* stand_in() {
  static void* const library = []() -> void* {
    const char* path = secure_getenv("TORCH_GLOW_CUDA_STAND_IN");
    if (path == nullptr || *path == '\0') return nullptr;
    void* opened = dlopen(path, RTLD_NOW);
    if (opened == nullptr) decline("TORCH_GLOW_CUDA_STAND_IN cannot be loaded: ", dlerror());
    return opened;
  }();
  return library;
}

// Importing PyTorch loads the copies from its own packages, and those come before any others.
void* open_library(std::initializer_list<const char*> names) {
  if (stand_in() != nullptr) return stand_in();
  for (const int mode : {RTLD_NOLOAD, 0}) {
    for (const char* name : names) {
      if (void* library = dlopen(name, RTLD_LAZY | mode)) return library;
    }
  }
  return nullptr;
}

template <typename Table>
struct Loaded {
  template <typename Function>
  void find(Function& function, const char* name) {
    if (library != nullptr) function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr) missing = name;
  }

  void* library = nullptr;
  Table table;
  const char* missing = nullptr;
};

#define GLOW_FIND(name, ...) loaded.find(loaded.table.name, #name);

std::string describe(const Driver& functions, Status status) {
  const char* message = nullptr;
  functions.cuGetErrorString(status, &message);
  return message != nullptr ? message : text("error ", status);
}

}  // namespace

const Driver& driver() {
  static const Driver functions = [] {
    Loaded<Driver> loaded{open_library({"libcuda.so.1"})};
    decline_unless(loaded.library != nullptr, "NVIDIA's driver (libcuda.so.1) is not installed");
    GLOW_DRIVER_FUNCTIONS(GLOW_FIND)
    if (loaded.missing != nullptr)
      decline("NVIDIA's driver is older than CUDA 12.3: it lacks ", loaded.missing);
    if (const Status status = loaded.table.cuInit(0); status != 0)
      decline("NVIDIA's driver finds no usable GPU: ", describe(loaded.table, status));
    return loaded.table;
  }();
  return functions;
}

const Nvrtc& nvrtc() {
  static const Nvrtc functions = [] {
    Loaded<Nvrtc> loaded{open_library({"libnvrtc.so.13", "libnvrtc.so.12"})};
    GLOW_NVRTC_FUNCTIONS(GLOW_FIND)
    decline_unless(loaded.missing == nullptr,
                   "NVRTC (libnvrtc.so.13 or .12) was not found; PyTorch's CUDA builds bring it");
    return loaded.table;
  }();
  return functions;
}

const Blas* blas() {
  static const auto result = [] {
    Loaded<Blas> loaded{open_library({"libcublasLt.so.13", "libcublasLt.so.12"})};
    GLOW_BLAS_FUNCTIONS(GLOW_FIND)
    return loaded;
  }();
  return result.missing == nullptr ? &result.table : nullptr;
}

const Dnn* dnn() {
  static const auto result = [] {
    Loaded<Dnn> loaded{open_library({"libcudnn.so.9"})};
    GLOW_DNN_FUNCTIONS(GLOW_FIND)
    return loaded;
  }();
  return result.missing == nullptr ? &result.table : nullptr;
}

const Devices* stand_in_devices() {
  if (stand_in() == nullptr) return nullptr;
  const auto get = reinterpret_cast<const Devices* (*)()>(dlsym(stand_in(), "glow_devices"));
  decline_unless(get != nullptr, "TORCH_GLOW_CUDA_STAND_IN has no function glow_devices");
  return get();
}

void check_driver(Status status, std::string_view action) {
  if (status == 0) return;
  throw DeviceError(text("torch_glow could not ", action, ": ", describe(driver(), status)));
}

void check_library(Status status, std::string_view action) {
  if (status != 0) throw DeviceError(text("torch_glow could not ", action, ": status ", status));
}

}  // namespace glow::cuda
