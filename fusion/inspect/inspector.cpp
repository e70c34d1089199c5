#include "fusion/inspector.h"

#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <map>

#include "fusion/backends.h"
#include "fusion/devices.h"
#include "fusion/inspect/reproducer.h"
#include "fusion/inspect/stopwatch.h"
#include "torch_glow/ir/printer.h"
#include "torch_glow/report/files.h"
#include "torch_glow/report/wording.h"
#include "torch_glow/runtime/counters.h"
#include "torch_glow/runtime/mutex.h"

namespace glow::fusion {
namespace {

// The calls that narrow a difference are not the user's.
constinit thread_local bool is_narrowing = false;
std::atomic<int64_t> inspected_groups = 0;

// A debugging switch must not fail the call, nor warn of the same fault on each.
void try_to_write(const char* what, const std::function<void()>& write) {
  static std::atomic<size_t> last_fault = 0;
  try {
    write();
  } catch (const std::runtime_error& error) {
    const size_t fault = std::hash<std::string>()(error.what());
    if (last_fault.exchange(fault) == fault) return;
    TORCH_WARN("torch_glow could not write ", what, ": ", printable(error.what()));
  }
}

std::string first_line_of(const std::exception& error) {
  std::string_view message = error.what();
  message.remove_prefix(std::min(message.find_first_not_of('\n'), message.size()));
  return printable(message.substr(0, message.find('\n')));
}

Outputs clones_of(const Outputs& tensors) {
  Outputs clones;
  for (const at::Tensor& tensor : tensors) clones.push_back(tensor.clone());
  return clones;
}

void overwrite(const Outputs& targets, const Outputs& elements) {
  for (size_t i = 0; i < targets.size(); ++i) targets[i].copy_(elements[i]);
}

// Nothing if all agree.
std::string first_difference(const char* noun, const Outputs& ours, const Outputs& theirs) {
  for (size_t i = 0; i < ours.size(); ++i) {
    const Comparison comparison = compare(ours[i], theirs[i]);
    if (!comparison.agrees) return text("In ", noun, ' ', i, ", ", comparison.summary, '.');
  }
  return {};
}

class GroupInspector final : public Inspector {
 public:
  explicit GroupInspector(const Body& body) : body_(body) {}

  const char* run(const Call& call, Outputs& outputs) override;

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

[[maybe_unused]] const auto inspector_maker =
    Inspector::make = [](const Body& body) -> std::unique_ptr<Inspector> {
  return std::make_unique<GroupInspector>(body);
};

const char* GroupInspector::run(const Call& call, Outputs& outputs) {
  if (is_narrowing) return call.plan.run(call.operands, call.threads, outputs, call.dry);
  // A lowered module keeps its own settings, but these switches reach it too.
  const SharedSettings current = current_settings();
  const auto is_on = [&](bool Settings::* flag) { return call.settings.*flag || (*current).*flag; };
  if (is_on(&Settings::dump_glow_dag)) try_to_write("a group's picture", [&] { draw(call); });
  if (call.dry) return call.plan.run(call.operands, call.threads, outputs, true);

  const bool traces = is_on(&Settings::glow_tracing);
  const char* obstacle = is_on(&Settings::jit_vs_glow_compare) ? run_compared(call, traces, outputs)
                                                               : run_timed(call, traces, outputs);
  if (obstacle == nullptr && Report::active != nullptr)
    Report::active->add(this, [&] { return describe(call); });
  return obstacle;
}

const GroupInspector::Facts& GroupInspector::facts() {
  const std::scoped_lock lock(mutex_);
  if (!facts_) facts_ = {++inspected_groups, body_.operators()};
  return *facts_;
}

GroupInspector::Known& GroupInspector::known(const Executable& executable) {
  const auto [entry, is_new] = known_.try_emplace(executable.weak_from_this());
  if (is_new) std::erase_if(known_, [](const auto& other) { return other.first.expired(); });
  return entry->second;
}

CompiledGroup GroupInspector::describe(const Call& call) {
  return call.plan.describe(backend_name(call.settings, placement_of(call.operands)),
                            facts().operators);
}

void GroupInspector::draw(const Call& call) {
  const std::filesystem::path folder = debug_folder();
  const int64_t number = facts().number;
  std::unique_lock lock(mutex_);
  if (std::exchange(known(call.plan.executable()).drawn_in, folder) == folder) return;
  lock.unlock();
  Report report;
  report.groups.push_back(describe(call));
  const std::string picture = to_dot(report);
  lock.lock();
  write_file(folder / text("group-", getpid(), '-', number, ".dot"), picture);
}

const char* GroupInspector::run_timed(const Call& call, bool traces, Outputs& outputs) {
  const auto run_plan = [&] { return call.plan.run(call.operands, call.threads, outputs, false); };
  const bool times = traces || call.plan.dumps_times || Profiler::any_is_active();
  if (!times && !at::hasCallbacks()) return run_plan();

  const Facts& own = facts();
  const auto steps_of = [&](const Executable& executable) {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<const NamedSteps>& steps = known(executable).steps;
    if (!steps) steps = std::make_shared<NamedSteps>(executable, own.operators);
    return steps;
  };
  // Before the clock starts.
  steps_of(call.plan.executable());
  TimedCall timed;
  {
    Stopwatch stopwatch(own.number, call.inputs, steps_of);
    stopwatch.wants_times = times;
    if (const char* obstacle = run_plan()) return obstacle;
    timed = stopwatch.finish();
  }
  if (times) Profiler::add_to_all(timed);
  if (traces) try_to_write("its trace", [&] { add_to_trace(timed); });
  if (call.plan.dumps_times) dump("times", to_text(timed));
  return nullptr;
}

const char* GroupInspector::run_compared(const Call& call, bool traces, Outputs& outputs) {
  const at::NoGradGuard no_gradients;
  const Outputs written = call.plan.written(call.operands), before = clones_of(written);
  if (const char* obstacle = run_timed(call, traces, outputs)) return obstacle;

  // Outputs may be views of the inputs that are written, so ours are set aside.
  const Outputs ours = written.empty() ? outputs : clones_of(outputs), after = clones_of(written);
  const auto leave_ours = c10::make_scope_exit([&] { overwrite(written, after); });
  const Report::Scope unreported(nullptr);
  overwrite(written, before);
  Outputs theirs;
  body_.original().run(call.inputs, theirs);
  std::string difference = first_difference("output", ours, theirs);
  if (difference.empty()) difference = first_difference("written input", after, written);
  if (difference.empty()) return nullptr;
  ++counters.differing_runs;
  overwrite(written, before);
  report_difference(call, difference);
  return nullptr;
}

void GroupInspector::report_difference(const Call& call, const std::string& difference) {
  {
    const std::scoped_lock lock(mutex_);
    const auto is_same = [&](const Settings& other) { return same_code(other, call.settings); };
    if (std::ranges::any_of(differed_under_, is_same)) return;
    differed_under_.push_back(call.settings);
  }
  is_narrowing = true;
  const auto stop = c10::make_scope_exit([] { is_narrowing = false; });
  const std::vector<Operator>& operators = facts().operators;
  std::string message = "torch_glow: a group differs from PyTorch. " + difference;
  const char* setback = "Its first node that differs was not found: ";
  try {
    Tape tape;
    body_.translate(call.operands, call.settings, &tape);
    tape.results.resize(body_.output_count);
    const auto settings = std::make_shared<const Settings>(settings_to_reproduce(call.settings));
    const std::optional<Culprit> culprit = narrow(std::move(tape), settings);
    decline_unless(culprit.has_value(), "compiled again, the group agrees. It starts with ",
                   operators.empty() ? "no operator" : name_of(operators[0]));
    const auto found = std::ranges::find(operators, culprit->origin, &Operator::origin);
    const Operator node = found != operators.end() ? *found : Operator{culprit->op};
    message += text("\nThe first node that differs is ", name_of(node), ": ",
                    culprit->comparison.summary, '.');
    setback = "No program was written to reproduce it: ";
    message += "\nThis program reproduces it: " +
               printable(write_reproducer(*culprit, node, *settings).string());
  } catch (const std::exception& error) {
    message += text('\n', setback, first_line_of(error));
  }
  TORCH_WARN(message,
             "\nThis group will not warn again, but stats() counts its calls in differing_runs.");
}

}  // namespace
}  // namespace glow::fusion
