// A group's calls when somebody is looking: a report, a profiler or a debugging switch.
#pragma once

#include <memory>

#include "fusion/body.h"
#include "fusion/plan.h"

namespace glow::fusion {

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

  virtual ~Inspector() = default;

  // As Plan::run, and with the same results.
  virtual const char* run(const Call& call, Outputs& outputs) = 0;

  // inspect/ sets this as the library loads. It stands above the groups, since it makes and runs
  // some of its own.
  using Maker = std::unique_ptr<Inspector> (*)(const Body& body);
  static Maker make;
};

}  // namespace glow::fusion
