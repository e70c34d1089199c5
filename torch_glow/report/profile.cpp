#include "torch_glow/report/profile.h"

#include <algorithm>
#include <atomic>

#include "torch_glow/ir/error.h"
#include "torch_glow/report/wording.h"
#include "torch_glow/runtime/mutex.h"

namespace glow {
namespace {

struct Registry {
  Mutex mutex;  // It guards the profilers' contents too.
  std::vector<Profiler*> profilers;
};

// Made on loading, since a child of fork would wait for ever for a half-made local static.
Registry& registry = *new Registry;
std::atomic<bool> any_profiler = false;

double seconds_of(const auto& span) {
  return std::chrono::duration<double>(span.end - span.start).count();
}

// In thousands of millions a second.
std::string rate(int64_t count, double seconds) {
  return count == 0 || seconds <= 0 ? "" : rounded(static_cast<double>(count) / seconds / 1e9);
}

std::vector<Profile::Entry> merge_likes(const Profile& profile) {
  std::vector<Profile::Entry> rows;
  std::vector<std::vector<std::string>> modules;
  std::map<std::string, size_t> places;
  for (const Profile::Entry& entry : profile.kernels) {
    const std::string key = text(likeness_of(entry.kernel), '\n', entry.kernel.bytes);
    const size_t row = places.emplace(key, rows.size()).first->second;
    if (row == rows.size()) rows.push_back({entry.group, entry.kernel});
    rows[row].calls += entry.calls;
    rows[row].seconds += entry.seconds;
    modules.resize(rows.size());
    modules[row].push_back(entry.kernel.module);
  }
  for (size_t row = 0; row < rows.size(); ++row) rows[row].kernel.module = merged(modules[row]);
  std::ranges::stable_sort(rows, std::greater<>(), &Profile::Entry::seconds);
  return rows;
}

}  // namespace

Profiler::Profiler() {
  const std::scoped_lock lock(registry.mutex);
  registry.profilers.push_back(this);
  any_profiler = true;
}

void Profiler::stop() {
  const std::scoped_lock lock(registry.mutex);
  std::erase(registry.profilers, this);
  any_profiler = !registry.profilers.empty();
}

Profile Profiler::profile() const {
  const std::scoped_lock lock(registry.mutex);
  return profile_;
}

bool Profiler::any_is_active() { return any_profiler.load(std::memory_order_relaxed); }

void Profiler::add_to_all(const TimedCall& call) {
  const std::scoped_lock lock(registry.mutex);
  for (Profiler* profiler : registry.profilers) {
    Profile& profile = profiler->profile_;
    ++profile.calls;
    profile.seconds += seconds_of(call);
    for (const TimedCall::Step& step : call.steps) {
      const auto [place, is_new] =
          profiler->places_.try_emplace(step.kernel, profile.kernels.size());
      if (is_new) profile.kernels.push_back({call.group, *step.kernel});
      ++profile.kernels[place->second].calls;
      profile.kernels[place->second].seconds += seconds_of(step);
    }
  }
}

std::string group_name(int64_t group) { return text("glow::FusionGroup ", group); }

std::vector<Table> tables_of(const Profile& profile) {
  if (profile.calls == 0) return {{"No backend ran a group."}};
  Table table{.columns = {{"Share", true},
                          {"Calls", true},
                          {"Each", true},
                          {"GFLOP/s", true},
                          {"GB/s", true},
                          {"Operators"},
                          {"Kernel"},
                          {"Result"},
                          {"Where"}}};
  double inside = 0;
  for (const auto& [group, kernel, calls, seconds] : merge_likes(profile)) {
    const double each = seconds / static_cast<double>(calls);
    table.blocks.push_back({.rows = {{percentage(seconds / profile.seconds), std::to_string(calls),
                                      duration(each), rate(kernel.operations, each),
                                      rate(kernel.bytes, each), printable(operators_of(kernel)),
                                      kernel.method, kernel.result, printable(place_of(kernel))}}});
    inside += seconds;
  }
  table.title = text(counted(profile.calls, "group call"), " took ", duration(profile.seconds),
                     ", ", percentage(inside / profile.seconds), " of it in kernels");
  return {table};
}

std::string to_text(const Profile& profile) { return to_text(tables_of(profile)); }

std::string to_text(const TimedCall& call) {
  Table table{
      text(group_name(call.group), ": ", duration(seconds_of(call))),
      {{"us", true}, {"Estimated cycles", true}, {"GFLOP/s", true}, {"GB/s", true}, {"Kernel"}}};
  for (const TimedCall::Step& step : call.steps) {
    const ReportedKernel& kernel = *step.kernel;
    const double seconds = seconds_of(step);
    table.blocks.push_back(
        {.rows = {{rounded(seconds * 1e6), std::to_string(kernel.estimated_cycles),
                   rate(kernel.operations, seconds), rate(kernel.bytes, seconds),
                   text(kernel.name, " for ", purpose_of(kernel))}}});
  }
  return to_text(std::vector{table});
}

}  // namespace glow
