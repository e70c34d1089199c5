#pragma once

#include "torch_glow/runtime/backend.h"
#include "torch_glow/runtime/devices.h"

namespace glow::cuda {

// Throws Unsupported, which says what is missing, unless the driver finds a GPU and NVRTC is there.
void expect_libraries();
// The versions of those, and which of the other libraries are there.
std::string details();

struct Replication {
  std::vector<int> allowed;  // Empty if all GPUs are.
  int count = 1;
  bool saturate = false;
};

// A graph of CPU tensors is compiled for `count` of the allowed GPUs, starting with the current one
// if it is among them. A call goes to the one that has the fewest running, or with `saturate` to
// all of them, if its rows are independent. A graph of CUDA tensors runs where they are.
std::unique_ptr<Compiler> make_compiler(const Host& host, const Devices& devices,
                                        Replication replication = {});

}  // namespace glow::cuda
