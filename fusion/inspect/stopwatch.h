// Follows one call's kernels, for our own profiles and for PyTorch's profiler.
#pragma once

#include <ATen/record_function.h>

#include "fusion/operands.h"
#include "torch_glow/report/profile.h"
#include "torch_glow/runtime/backend.h"

namespace glow::fusion {

// An executable's steps.
struct NamedSteps {
  NamedSteps(const Executable& executable, const std::vector<Operator>& operators);

  std::vector<ReportedKernel> kernels;
  std::vector<std::string> events;  // Their names in PyTorch's profiler.
};

// It watches this thread's runs while it lives.
class Stopwatch final : public KernelWatcher {
 public:
  using Namer = std::function<std::shared_ptr<const NamedSteps>(const Executable&)>;

  Stopwatch(int64_t group, Inputs inputs, Namer namer);
  ~Stopwatch() override { active = outer_; }

  void start(const Executable& executable) override;
  void begin(size_t step) noexcept override;
  void end() noexcept override;
  TimedCall finish();

 private:
  Namer namer_;
  std::shared_ptr<const NamedSteps> steps_;
  TimedCall call_;
  bool is_in_step_ = false;
  std::vector<IValue> inputs_;
  at::RecordFunction group_event_{at::RecordScope::FUNCTION};
  std::optional<at::RecordFunction> step_event_;
  KernelWatcher* outer_ = active;
};

}  // namespace glow::fusion
