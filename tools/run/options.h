// The command line.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/run/input_spec.h"
#include "torch_glow/runtime/settings.h"

namespace glow::run {

enum class Exit { Success = 0, Differs = 1, BadArgument = 2, BadFile = 3, ModelFailed = 4 };

// Past this, the system may refuse to start them, and OpenMP then ends the process.
inline constexpr int kMostThreads = 1024;

struct Options {
  std::string model, method = "forward";
  std::optional<std::string> inputs;
  std::vector<InputSpec> shapes;
  uint64_t seed = 0;

  // What is absent stays as a lowered module has it, or else at its default.
  std::optional<std::string> backend;
  std::optional<int> num_devices;
  std::optional<std::vector<std::string>> blocklist;
  std::optional<bool> fp16;

  std::vector<std::string> devices;
  std::optional<int> threads;
  bool strict = false;

  bool compare = false, time = false, explain = false, profile = false, json = false;
  std::optional<double> rtol, atol;
  double seconds = 2;
  std::optional<int> clients;
  std::optional<std::string> dot, output;

  bool changes_settings() const { return backend || num_devices || blocklist || fp16; }
  Settings applied_to(Settings settings) const;
};

// Fills `options`, and returns false if it has printed the help or the version instead. Throws
// std::invalid_argument, having still set `json`.
bool parse_options(int argc, char** argv, Options& options);

}  // namespace glow::run
