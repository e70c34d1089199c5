// What the command prints. The fields' names are the keys of its JSON.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tools/run/options.h"
#include "tools/run/timing.h"

namespace glow::run {

// A tensor, or another value that is not a container.
struct Leaf {
  std::string name, type;
  std::optional<std::vector<int64_t>> shape;  // A tensor's.
};

struct Difference {
  std::string name;
  bool agrees = false;
  double largest_error = 0;
  std::string summary;
};

struct Timings {
  int clients = 1;
  Timing glow, torchscript;
};

struct Rendered {
  std::string text, json;
};

struct Findings {
  std::string model, method;
  Settings settings;
  int threads = 1;
  std::vector<Leaf> inputs, outputs;
  double first_call_ms = 0;
  std::map<std::string, int64_t> stats;  // After the first call.
  std::optional<std::vector<Difference>> comparison;
  std::optional<Timings> timing;
  std::optional<Rendered> explanation, profile;

  bool agrees() const;
};

void print(const Findings& findings, bool as_json);

void print_error(const std::string& what, Exit code, bool as_json);

}  // namespace glow::run
