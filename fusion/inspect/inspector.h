// A group's calls when somebody is looking: a report, a profiler or a debugging switch.
#pragma once

#include <map>

#include "fusion/body.h"
#include "fusion/plan.h"
#include "torch_glow/runtime/mutex.h"

namespace glow::fusion {

struct NamedSteps;

class Inspector {
 public:
  struct Call {
    const Plan& plan;
    const Settings& settings;
    const Operands& operands;
    Inputs inputs;
    int threads = 1;
    bool dry = false;
  };

  explicit Inspector(const Body& body) : body_(body) {}

  // All that a call pays when nobody is.
  static bool is_wanted(const Plan& plan, const Settings& settings);
  // As Plan::run, and with the same results.
  const char* run(const Call& call, Outputs& outputs);

 private:
  struct Facts {
    int64_t number = 0;
    std::vector<Operator> operators;
  };
  struct Known {
    std::shared_ptr<const NamedSteps> steps;
    std::string drawn_in;  // The folder that has its picture.
  };

  const Facts& facts();
  // The caller holds the mutex.
  Known& known(const Executable& executable);
  CompiledGroup describe(const Call& call);
  void draw(const Call& call);
  const char* run_timed(const Call& call, bool traces, Outputs& outputs);
  const char* run_compared(const Call& call, bool traces, Outputs& outputs);
  void report_difference(const Call& call, const std::string& difference);

  const Body& body_;
  Mutex mutex_;
  std::optional<Facts> facts_;
  std::map<std::weak_ptr<const Executable>, Known, std::owner_less<>> known_;
  std::vector<Settings> differed_under_;
};

}  // namespace glow::fusion
