// A lowered module as a ScriptModule, which torch::jit::load reads and which runs without Python.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "torch_glow/runtime/settings.h"

namespace glow::fusion {

// A snapshot of one method of `module`, which keeps these settings. Module::save can write it. If
// `module` is already lowered, this is `with_settings`. Otherwise its lowered submodules keep
// their own.
torch::jit::Module lower(const torch::jit::Module& module, const Settings& settings,
                         const std::string& method = "forward");

// Whether `module` itself is one. An ordinary module may still have such submodules.
bool is_lowered(const torch::jit::Module& module);

// The settings that a method keeps for calls of any shape. Nothing if it is not lowered.
std::optional<Settings> settings_of(const torch::jit::Module& module,
                                    const std::string& method = "forward");

struct ExampleInput {
  std::string name;  // Of the method's parameter.
  c10::ScalarType dtype;
  std::vector<int64_t> sizes;
};

// The tensor arguments that the method was lowered with, or none if they are not known.
std::vector<ExampleInput> example_inputs(const torch::jit::Module& module,
                                         const std::string& method = "forward");

// A copy in which the module and all its lowered submodules keep these settings instead. It has its
// own state, and shares the lowered modules' other weights. Without settings, PyTorch runs them.
torch::jit::Module with_settings(const torch::jit::Module& module,
                                 const std::optional<Settings>& settings);

// The same, with what `change` makes of each of the settings that they keep now.
using SettingsChange = std::function<std::optional<Settings>(const std::optional<Settings>&)>;
torch::jit::Module with_changed_settings(const torch::jit::Module& module,
                                         const SettingsChange& change);

// While one lives, a file that this thread loads may ask for a backend or for devices that are
// missing. Its module then fails when called, but `with_settings` can replace them.
class DeferredChecks {
 public:
  DeferredChecks();
  DeferredChecks(const DeferredChecks&) = delete;
  DeferredChecks& operator=(const DeferredChecks&) = delete;
  ~DeferredChecks();

  static bool are_active();
};

}  // namespace glow::fusion
