// Runs the CUDA backend on the emulator.
#pragma once

#include <cstdlib>

#include "backends/cuda/backend.h"
#include "tests/cpp/harness.h"
#include "tests/emulator/emulator.h"
#include "torch_glow/ir/composites.h"

namespace glow::testing {

class Emulated : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!emulator::glow_emulator_has_nvrtc()) GTEST_SKIP() << "NVRTC was not found";
    setenv("TORCH_GLOW_CUDA_STAND_IN", GLOW_EMULATOR, 1);
    selection = {};
  }

  void TearDown() override {
    unsetenv("TORCH_GLOW_CUDA_OFF");
    controls.refuse_branches = controls.refuse_graphs = false;
    controls.refuse_updates = controls.refuse_library_work = false;
    EXPECT_EQ(controls.allocated_bytes, 0) << "device memory is left behind";
    EXPECT_EQ(controls.live_graphs, 0);
  }

  static void prefer_libraries() { setenv("TORCH_GLOW_CUDA_OFF", "tiles", 1); }

  static std::unique_ptr<Compiler> make_compiler(const Host& on = host()) {
    return cuda::make_compiler(on, *emulator::glow_devices());
  }

  static ::testing::AssertionResult agrees(const std::vector<Value>& outputs,
                                           double tolerance = 1e-5) {
    return matches_interpreter(make_compiler, finish(outputs), tolerance);
  }

  emulator::Controls& controls = *emulator::glow_emulator_controls();
  emulator::Selection& selection = *emulator::glow_emulator_selection();
};

}  // namespace glow::testing
