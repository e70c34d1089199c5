// Opens NVIDIA's libraries, each when it is first needed.
#pragma once

#include <memory>
#include <stdexcept>
#include <string_view>

#include "backends/cuda/libraries/api.h"
#include "torch_glow/runtime/devices.h"

namespace glow::cuda {

// These two throw Unsupported, which says what is missing.
const Driver& driver();
const Nvrtc& nvrtc();
// Null where the library is missing. Generated kernels then do its work.
const Blas* blas();
const Dnn* dnn();

// TORCH_GLOW_CUDA_STAND_IN names one library that takes the place of all four, as the tests'
// emulator does. It has devices of its own. Null without one.
const Devices* stand_in_devices();

// A call of one of the libraries failed.
struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// `action` completes the sentence "could not ...".
void check_driver(Status status, std::string_view action);
void check_library(Status status, std::string_view action);

// One of the libraries' objects, with the function that destroys it.
using Owned = std::unique_ptr<void, Status (*)(Handle)>;

}  // namespace glow::cuda
