// What `explain` and the test helpers learn about the calls that they make.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_set>
#include <vector>

namespace glow::fusion {

// A tensor operator that PyTorch runs.
struct Leftover {
  std::string kind, reason, source;
};

struct CompiledGroup {
  std::string backend;
  std::vector<std::string> kinds;  // Of all the nodes that were lowered.
  int64_t tensor_operators = 0;
  std::vector<std::string> kernels;
};

class Report {
 public:
  std::vector<CompiledGroup> groups;
  std::vector<Leftover> leftovers;

  // False if this part of a program was seen before, as it is in a loop.
  bool is_new(const void* part) { return seen_.insert(part).second; }
  void add(const std::vector<Leftover>& more) {
    if (is_new(&more)) leftovers.insert(leftovers.end(), more.begin(), more.end());
  }

  // The report that this thread's calls add to, if there is one.
  static constinit thread_local Report* active;

 private:
  std::unordered_set<const void*> seen_;
};

}  // namespace glow::fusion
