// What `explain`, `glow-run` and the test helpers learn about the calls that they make.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "torch_glow/kernels/info.h"

namespace glow {

// A tensor operator of the user's. `source` is "file:line" and `module` a path such as
// "layer1.0.conv1". Either may be unknown, and both may hold any bytes.
struct Operator {
  std::string kind, source, module;
  Origin origin = kNoOrigin;
};

// One that PyTorch runs.
struct Leftover {
  std::string kind, reason, source, module;
};

// A kernel in the user's terms. See KernelInfo.
struct ReportedKernel {
  std::string name, method, result;
  std::vector<std::string> operators;  // Their kinds, in the order of the user's program.
  std::string source, module;          // Of the one that does most of the work.
  int64_t operations = 0, bytes = 0, estimated_cycles = 0;
  std::vector<size_t> producers;  // The earlier kernels whose results it reads.
  bool reads_input = false, writes_output = false;
};

// `operators` are in the order of their origins.
std::vector<ReportedKernel> reported_kernels(const std::vector<KernelInfo>& kernels,
                                             const std::vector<Operator>& operators);

struct CompiledGroup {
  std::string backend;
  std::vector<std::string> kinds;  // Of all the nodes that were lowered.
  int64_t tensor_operators = 0;
  std::vector<ReportedKernel> kernels;
  int64_t calls = 1;
};

class Report {
 public:
  // While it lives, this thread's calls add to the report, or to none if that is null.
  class Scope {
   public:
    explicit Scope(Report* report);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    Report* outer_;
  };

  std::vector<CompiledGroup> groups;
  std::vector<Leftover> leftovers;

  int64_t fused_operators() const;
  // The share of tensor operators that a backend runs.
  double fused_fraction() const;

  // False if this part of a program was seen before, as it is in a loop.
  bool is_new(const void* part) { return seen_.insert(part).second; }
  void add(const std::vector<Leftover>& more);
  // Counts one more call if the part was added before.
  void add(const void* part, const std::function<CompiledGroup()>& describe);

  // The report that this thread's calls add to, if there is one.
  static constinit thread_local Report* active;

 private:
  std::unordered_set<const void*> seen_;
  std::unordered_map<const void*, size_t> places_;
};

// The text and the Graphviz picture show once what repeats. The JSON holds everything.
std::string to_text(const Report& report);
std::string to_dot(const Report& report);
std::string to_json(const Report& report);
// Throws std::invalid_argument for anything but what `to_json` gave.
Report report_from_json(std::string_view json);

}  // namespace glow
