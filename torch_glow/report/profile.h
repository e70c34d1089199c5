// The time that each kernel takes.
#pragma once

#include <chrono>
#include <map>
#include <memory>

#include "torch_glow/report/report.h"
#include "torch_glow/report/table.h"

namespace glow {

// One call of a group by a backend.
struct TimedCall {
  using Clock = std::chrono::steady_clock;
  // Kernels that run together are described as one.
  struct Step {
    std::shared_ptr<const ReportedKernel> kernel;
    Clock::time_point start, end;
  };

  int64_t group = 0;  // Its number in this process.
  Clock::time_point start, end;
  std::vector<Step> steps;
};

struct Profile {
  struct Entry {
    int64_t group = 0;
    ReportedKernel kernel;
    int64_t calls = 0;
    double seconds = 0;  // Of all those calls.
  };

  std::vector<Entry> kernels;  // In the order of their first calls.
  int64_t calls = 0;           // Of groups.
  double seconds = 0;          // Of those, with what they do besides their kernels.
};

// Times the calls of all threads from its construction until it stops.
class Profiler {
 public:
  Profiler();
  Profiler(const Profiler&) = delete;
  ~Profiler() { stop(); }

  void stop();
  Profile profile() const;

  static bool any_is_active();
  static void add_to_all(const TimedCall& call);

 private:
  Profile profile_;
  std::map<std::shared_ptr<const ReportedKernel>, size_t> places_;
};

// What a group is called in profiles and traces.
std::string group_name(int64_t group);

// The slowest first. Kernels that are alike share a row.
std::vector<Table> tables_of(const Profile& profile);
std::string to_text(const Profile& profile);
std::string to_json(const Profile& profile);
// Throws std::invalid_argument for anything but what `to_json` gave.
Profile profile_from_json(std::string_view json);

// Each step in turn, with all that is known of it, for those who tune kernels.
std::string to_text(const TimedCall& call);
// Events of Chrome's trace format, with commas between them.
std::string to_trace_events(const TimedCall& call);

}  // namespace glow
