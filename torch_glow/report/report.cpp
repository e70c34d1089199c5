#include "torch_glow/report/report.h"

#include <algorithm>
#include <set>
#include <utility>

#include "torch_glow/ir/error.h"

namespace glow {

constinit thread_local Report* Report::active = nullptr;

Report::Scope::Scope(Report* report) : outer_(std::exchange(active, report)) {}
Report::Scope::~Scope() { active = outer_; }

int64_t Report::fused_operators() const {
  int64_t count = 0;
  for (const CompiledGroup& group : groups) count += group.tensor_operators;
  return count;
}

double Report::fused_fraction() const {
  const auto fused = static_cast<double>(fused_operators());
  return leftovers.empty() ? 1 : fused / (fused + static_cast<double>(leftovers.size()));
}

void Report::add(const std::vector<Leftover>& more) {
  if (is_new(&more)) leftovers.insert(leftovers.end(), more.begin(), more.end());
}

void Report::add(const void* part, const std::function<CompiledGroup()>& describe) {
  const auto [place, is_first] = places_.emplace(part, groups.size());
  if (is_first) {
    groups.push_back(describe());
  } else {
    ++groups[place->second].calls;
  }
}

std::vector<ReportedKernel> reported_kernels(const std::vector<KernelInfo>& kernels,
                                             const std::vector<Operator>& operators) {
  std::vector<ReportedKernel> all;
  std::unordered_map<int32_t, std::vector<size_t>> writers;
  for (const KernelInfo& info : kernels) {
    ReportedKernel kernel{.name = info.name,
                          .method = info.method,
                          .result = text(info.result),
                          .operations = info.operations,
                          .bytes = info.bytes,
                          .estimated_cycles = info.estimated_cycles,
                          .reads_input = info.reads_input,
                          .writes_output = info.writes_output};
    for (const Origin origin : info.origins) {
      const auto found = std::ranges::lower_bound(operators, origin, {}, &Operator::origin);
      if (found == operators.end() || found->origin != origin) continue;
      if (kernel.operators.empty() || origin == info.main)
        std::tie(kernel.source, kernel.module) = std::tie(found->source, found->module);
      kernel.operators.push_back(found->kind);
    }
    std::set<size_t> producers;
    for (const int32_t tensor : info.reads)
      producers.insert(writers[tensor].begin(), writers[tensor].end());
    kernel.producers.assign(producers.begin(), producers.end());
    for (const int32_t tensor : info.writes) writers[tensor].push_back(all.size());
    all.push_back(std::move(kernel));
  }
  return all;
}

}  // namespace glow
