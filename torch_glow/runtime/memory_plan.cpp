#include "torch_glow/runtime/memory_plan.h"

#include <algorithm>
#include <map>

#include "torch_glow/ir/error.h"
#include "torch_glow/ir/printer.h"

namespace glow {
namespace {

struct Lifetime {
  int32_t buffer = 0;
  int64_t bytes = 0;
  size_t first = SIZE_MAX, last = 0;
};

// No arena can be smaller.
int64_t most_live_bytes(const std::vector<Lifetime>& lifetimes) {
  std::map<size_t, int64_t> changes;
  for (const Lifetime& lifetime : lifetimes) {
    if (lifetime.first > lifetime.last) continue;
    changes[lifetime.first] += lifetime.bytes;
    changes[lifetime.last + 1] -= lifetime.bytes;
  }
  int64_t live = 0, most = 0;
  for (const auto& [step, change] : changes) most = std::max(most, live += change);
  return most;
}

}  // namespace

MemoryPlan plan_memory(const Schedule& schedule) {
  std::vector<Lifetime> lifetimes;
  for (const Buffer& buffer : schedule.buffers) {
    const int64_t bytes = buffer.kind == Buffer::Kind::Temporary ? round_up(buffer.bytes, 64) : 0;
    lifetimes.push_back({static_cast<int32_t>(lifetimes.size()), bytes});
  }
  for (size_t step = 0; step < schedule.kernels.size(); ++step) {
    for (const Place& place : schedule.kernels[step].slots) {
      lifetimes[place.buffer].first = std::min(lifetimes[place.buffer].first, step);
      lifetimes[place.buffer].last = step;
    }
  }
  // Kernels that run at once use all their buffers at once, but for those that they hand on.
  for (size_t first = 0, end = 1; first < schedule.kernels.size(); first = end++) {
    while (end < schedule.kernels.size() && schedule.kernels[end].takes_lines) ++end;
    for (size_t step = first; step < end; ++step) {
      for (const Place& place : schedule.kernels[step].slots) {
        Lifetime& lifetime = lifetimes[place.buffer];
        if (lifetime.first >= first && lifetime.first < lifetime.last && lifetime.last < end)
          continue;
        lifetime.first = std::min(lifetime.first, first);
        lifetime.last = std::max(lifetime.last, end - 1);
      }
    }
  }
  for (int32_t check : schedule.checks) lifetimes[check].last = schedule.kernels.size();
  std::erase_if(lifetimes, [](const Lifetime& lifetime) { return lifetime.bytes == 0; });

  // The largest first, each in the lowest gap that holds it.
  std::ranges::stable_sort(lifetimes, std::greater<>(), &Lifetime::bytes);
  MemoryPlan plan{std::vector<int64_t>(schedule.buffers.size())};
  // By offset, and then by first step. The lifetimes at one offset do not overlap.
  std::map<int64_t, std::map<size_t, const Lifetime*>> placed;
  for (const Lifetime& lifetime : lifetimes) {
    int64_t offset = 0;
    for (const auto& [start, others] : placed) {
      if (start >= offset + lifetime.bytes) break;
      for (auto other = std::make_reverse_iterator(others.upper_bound(lifetime.last));
           other != others.rend() && other->second->last >= lifetime.first; ++other) {
        offset = std::max(offset, start + other->second->bytes);
      }
    }
    placed[offset].emplace(lifetime.first, &lifetime);
    plan.offsets[lifetime.buffer] = offset;
    plan.bytes = std::max(plan.bytes, offset + lifetime.bytes);
  }
  if (should_dump("memory")) {
    dump("memory", text("an arena of ", plan.bytes, " bytes, of which ", most_live_bytes(lifetimes),
                        " are live at once"));
  }
  return plan;
}

}  // namespace glow
