#include "fusion/inspect/stopwatch.h"

#include "torch_glow/ir/error.h"
#include "torch_glow/report/wording.h"

namespace glow::fusion {

namespace {

// PyTorch's traces do not escape a name, and drop one that is not ASCII. So it is spelt as in a
// URL.
std::string event_name(const ReportedKernel& kernel) {
  std::string name = "glow::";
  for (const char letter : label_of(kernel)) {
    const int code = letter & 0xff;
    const bool is_plain = code < 0x80 && letter != '"' && letter != '\\';
    name += is_plain ? std::string(1, letter) : text('%', std::hex, std::uppercase, code);
  }
  return name;
}

}  // namespace

NamedSteps::NamedSteps(const Executable& executable, const std::vector<Operator>& operators) {
  std::vector<KernelInfo> steps;
  std::vector<int64_t> sizes;
  for (KernelInfo& kernel : executable.kernels()) {
    if (kernel.joins_previous) {
      steps.back().absorb(kernel);
      steps.back().result = kernel.result;
      ++sizes.back();
    } else {
      steps.push_back(std::move(kernel));
      sizes.push_back(1);
    }
  }
  for (size_t i = 0; i < steps.size(); ++i) {
    if (sizes[i] > 1) steps[i].method += text(" and ", sizes[i] - 1, " more");
  }
  kernels = reported_kernels(steps, operators);
  for (const ReportedKernel& kernel : kernels) events.push_back(event_name(kernel));
}

Stopwatch::Stopwatch(int64_t group, Inputs inputs, Namer namer)
    : namer_(std::move(namer)), call_{group} {
  if (group_event_.isActive()) {
    for (size_t i = 0; group_event_.needsInputs() && i < inputs.size(); ++i)
      inputs_.push_back(*inputs[i]);
    group_event_.before(group_name(group), &inputs_);
  }
  call_.start = TimedCall::Clock::now();
  active = this;
}

void Stopwatch::start(const Executable& executable) {
  steps_ = namer_(executable);
  call_.steps.reserve(call_.steps.size() + steps_->kernels.size());
}

void Stopwatch::begin(size_t step) noexcept {
  end();
  if (group_event_.isActive()) {
    step_event_.emplace(at::RecordScope::FUNCTION)
        .before(steps_->events[step], c10::ArrayRef<const IValue>());
  }
  call_.steps.push_back({{steps_, &steps_->kernels[step]}, TimedCall::Clock::now()});
  is_in_step_ = true;
}

void Stopwatch::end() noexcept {
  if (!std::exchange(is_in_step_, false)) return;
  call_.steps.back().end = TimedCall::Clock::now();
  step_event_.reset();
}

TimedCall Stopwatch::finish() {
  call_.end = TimedCall::Clock::now();
  return std::move(call_);
}

}  // namespace glow::fusion
