// torch_glow for a LibTorch program. Linking the library is enough for torch::jit::load to read
// lowered modules. docs/serving.md is the manual.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "torch_glow/runtime/settings.h"

#pragma GCC visibility push(default)
namespace torch_glow {

// The fields of Python's torch_glow.Settings. There is one current value for the whole process.
using Settings = glow::Settings;

Settings get_settings();

// A bad value throws std::invalid_argument, which names the valid ones, and changes nothing.
void set_settings(Settings settings);

// Fuses each TorchScript graph that first runs from now on, without gradients.
void enable_fusion();
void disable_fusion();

// Makes these the current settings, and puts back those before them when it is destroyed.
class [[nodiscard]] ScopedSettings {
 public:
  explicit ScopedSettings(Settings settings);
  ScopedSettings(const ScopedSettings&) = delete;
  ScopedSettings& operator=(const ScopedSettings&) = delete;
  ~ScopedSettings();

 private:
  Settings before_;
};

// A compiled snapshot of `module` for inference, which keeps these settings and can be saved.
// Submodules that are already lowered keep their own.
torch::jit::Module lower(const torch::jit::Module& module, Settings settings = get_settings());

// Reads what torch.jit.save wrote, lowered or not. Unlike torch::jit::load, it says what is wrong
// with any other file, in a std::runtime_error. `device` is Python's `map_location`.
torch::jit::Module load(const std::filesystem::path& file, std::optional<c10::Device> device = {});

// The same for what torch.save wrote: tensors, numbers and strings, in tuples, lists and dicts.
// Unlike torch::pickle_load, it reads a state dict.
c10::IValue load_values(const std::filesystem::path& file, std::optional<c10::Device> device = {});

// The counters of Python's torch_glow.stats(), such as "compiled_runs" and "fallback_runs".
std::map<std::string, int64_t> stats();

}  // namespace torch_glow
#pragma GCC visibility pop
