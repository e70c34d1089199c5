#include "backends/cuda/dependencies.h"

#include <algorithm>
#include <bitset>

namespace glow::cuda {
namespace {

// The search is quadratic, so a longer program runs in its order.
constexpr size_t kMostSteps = 4096;
using StepSet = std::bitset<kMostSteps>;

struct Uses {
  StepSet writers, readers;  // Of the present contents.
  StepSet before;            // What those writers waited for.
};

}  // namespace

std::vector<std::vector<size_t>> find_predecessors(const std::vector<Step>& steps,
                                                   const std::vector<Buffer>& buffers,
                                                   const std::vector<int64_t>& offsets) {
  std::vector<std::vector<size_t>> predecessors(steps.size());
  if (steps.size() > kMostSteps) {
    for (size_t i = 1; i < steps.size(); ++i) predecessors[i] = {i - 1};
    return predecessors;
  }
  const auto overlap = [&](int32_t a, int32_t b) {
    return buffers[a].kind == Buffer::Kind::Temporary && buffers[b].kind == buffers[a].kind &&
           std::max(offsets[a], offsets[b]) <
               std::min(offsets[a] + buffers[a].bytes, offsets[b] + buffers[b].bytes);
  };
  std::map<int32_t, Uses> uses;
  std::vector<StepSet> ancestors(steps.size());
  for (size_t i = 0; i < steps.size(); ++i) {
    StepSet needed;
    for (const Step::Operand& operand : steps[i].operands) {
      const int32_t buffer = operand.place.buffer;
      const bool is_new = !uses.contains(buffer);
      Uses& own = uses[buffer];
      if (!operand.written) {
        needed |= own.writers;
        own.readers.set(i);
        continue;
      }
      if (!steps[i].joins_previous) own = {{}, {}, own.writers | own.readers};
      if (is_new) {
        for (const auto& [other, earlier] : uses) {
          if (overlap(buffer, other)) own.before |= earlier.writers | earlier.readers;
        }
      }
      needed |= own.before;
      own.writers.set(i);
    }
    for (size_t earlier = i; earlier-- > 0;) {
      if (!needed[earlier] || ancestors[i][earlier]) continue;
      predecessors[i].push_back(earlier);
      (ancestors[i] |= ancestors[earlier]).set(earlier);
    }
  }
  return predecessors;
}

}  // namespace glow::cuda
