// glow-run: runs, checks, times and explains a saved model.
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/core/grad_mode.h>
#include <torch/csrc/jit/runtime/print_handler.h>

#include <iostream>

#include "fusion/checks.h"
#include "fusion/device_list.h"
#include "fusion/saved/module.h"
#include "library/torch_glow.h"
#include "tools/run/arguments.h"
#include "tools/run/findings.h"
#include "torch_glow/report/files.h"
#include "torch_glow/report/profile.h"
#include "torch_glow/report/report.h"
#include "torch_glow/runtime/typed_text.h"

namespace glow::run {
namespace {

namespace jit = torch::jit;

struct Failure : std::runtime_error {
  Failure(const std::string& message, Exit code) : std::runtime_error(message), code(code) {}
  Exit code;
};

// Gives whatever `step` throws an exit code.
template <typename Step>
auto failing_with(Exit code, const Step& step) {
  try {
    return step();
  } catch (const Failure&) {
    throw;
  } catch (const c10::Error& error) {
    throw Failure(error.what_without_backtrace(), code);
  } catch (const std::exception& error) {
    throw Failure(error.what(), code);
  }
}

void save(const std::string& path, std::string_view bytes) {
  try {
    replace_file(path, bytes);
  } catch (const std::system_error& error) {
    throw Failure("Cannot write '" + path + "': " + error.code().message(), Exit::BadFile);
  }
}

class Command {
 public:
  explicit Command(const Options& options) : options_(options) {}

  Findings run() {
    failing_with(Exit::BadArgument, [&] { configure(); });
    failing_with(Exit::BadFile, [&] { load(); });
    failing_with(Exit::BadArgument, [&] { choose_settings(), choose_arguments(); });
    failing_with(Exit::ModelFailed, [&] {
      const IValue result = first_call();
      if (options_.output) save(*options_.output, saved_bytes(result));
      if (options_.explain || options_.dot) explain();
      if (options_.profile) profile();
      if (options_.time) time();
    });
    return std::move(found_);
  }

 private:
  void configure() {
    if (options_.threads) at::set_num_threads(*options_.threads);
    // Several GPUs take turns only at calls on CPU tensors.
    if (options_.backend == "CUDA" && at::hasCUDA() && options_.num_devices.value_or(1) == 1) {
      const int first =
          fusion::available_indices(fusion::checked_settings(options_.applied_to({}))).at(0);
      device_ = {at::kCUDA, static_cast<c10::DeviceIndex>(first)};
    }
    found_ = {.model = options_.model, .method = options_.method, .threads = at::get_num_threads()};
  }

  void load() {
    // The settings that this machine cannot meet may be about to be replaced.
    std::optional<fusion::DeferredChecks> deferred;
    if (options_.backend || options_.num_devices) deferred.emplace();
    model_ = torch_glow::load(options_.model, device_);
    model_.eval();
    if (options_.inputs) saved_inputs_ = torch_glow::load_values(*options_.inputs, device_);
  }

  void choose_settings() {
    if (!model_.find_method(options_.method)) {
      std::vector<std::string> names;
      for (const jit::Method& method : model_.get_methods()) names.push_back(method.name());
      reject("The model has no method '", options_.method,
             "'. Its methods: ", c10::Join(", ", names));
    }
    const Settings own = fusion::settings_of(model_, options_.method).value_or(Settings());
    found_.settings =
        fusion::checked_settings(options_.applied_to(own), {.blocklist = own.blocklist});
    // A lowered module takes the devices and strictness from the process.
    torch_glow::set_settings(
        options_.applied_to({.backend = own.backend, .num_devices = own.num_devices}));
  }

  void choose_arguments() {
    const jit::Method method = model_.get_method(options_.method);
    std::vector<InputSpec> shapes = options_.shapes;
    if (shapes.empty()) {
      for (const auto& [name, dtype, sizes] : fusion::example_inputs(model_, options_.method)) {
        shapes.push_back({name, sizes, std::string(c10::getDtypeNames(dtype).first)});
      }
    }
    at::manual_seed(options_.seed);
    arguments_ = saved_inputs_ ? arguments_from(method, *saved_inputs_)
                               : random_arguments(method, shapes, device_);
    NamedValues leaves;
    for (const auto& [name, value] : arguments_) {
      if (!value.isNone()) add_leaves(name, value, leaves);
    }
    found_.inputs = describe(leaves);
  }

  IValue call(const jit::Method& method, jit::Stack stack) const {
    const at::NoGradGuard no_gradients;
    IValue result = method(std::move(stack));
    if (device_.is_cuda()) at::detail::getCUDAHooks().deviceSynchronize(device_.index());
    return result;
  }

  Call repeatable_call(const jit::Module& module) const {
    return [this, method = module.get_method(options_.method), stack = copies_of(arguments_)] {
      call(method, stack);
    };
  }

  // With the same random draws each time.
  IValue seeded_call(const jit::Module& module, NamedValues& leaves) const {
    at::manual_seed(options_.seed + 1);
    IValue result = call(module.get_method(options_.method), copies_of(arguments_));
    add_leaves("result", result, leaves);
    return result;
  }

  IValue first_call() {
    // A call may change the model's state, so both are made before either runs.
    if (options_.compare || options_.time) plain_ = fusion::with_settings(model_, std::nullopt);
    IValue result;
    NamedValues ours, theirs;
    found_.first_call_ms = milliseconds_of([&] {
      if (options_.changes_settings()) {
        model_ = fusion::with_changed_settings(model_, [&](const std::optional<Settings>& own) {
          return options_.applied_to(own.value_or(Settings()));
        });
      }
      if (!fusion::is_lowered(model_)) {
        model_ = fusion::lower(model_, found_.settings, options_.method);
      }
      result = seeded_call(model_, ours);
    });
    found_.stats = torch_glow::stats();
    found_.outputs = describe(ours);
    if (options_.compare) {
      seeded_call(plain_, theirs);
      found_.comparison =
          compare(ours, theirs, {options_.rtol, options_.atol, found_.settings.convert_to_fp16});
    }
    return result;
  }

  void explain() {
    Report report;
    {
      const Report::Scope scope(&report);
      repeatable_call(model_)();
    }
    if (options_.explain) found_.explanation = {to_text(report), to_json(report)};
    if (options_.dot) save(*options_.dot, to_dot(report));
  }

  void profile() {
    const Profiler profiler;
    time_clients(1, options_.seconds, [&] { return repeatable_call(model_); });
    const Profile kernels = profiler.profile();
    found_.profile = {to_text(kernels), to_json(kernels)};
  }

  void time() {
    const int clients = options_.clients.value_or(found_.settings.num_devices);
    if (clients > kMostThreads) throw Failure("Choose fewer --clients", Exit::BadArgument);
    const Timing glow =
        time_clients(clients, options_.seconds, [&] { return repeatable_call(model_); });
    // Each of PyTorch's calls gets as many threads as each of ours.
    const auto share = std::max<int64_t>(1, found_.threads / found_.settings.num_devices);
    at::set_num_threads(static_cast<int>(share));
    found_.timing = {clients, glow, time_clients(clients, options_.seconds, [&] {
                       at::init_num_threads();
                       return repeatable_call(plain_);
                     })};
  }

  const Options& options_;
  c10::Device device_ = at::kCPU;
  jit::Module model_, plain_;
  std::optional<IValue> saved_inputs_;
  Arguments arguments_;
  Findings found_;
};

Exit run(int argc, char** argv) {
  Options options;
  try {
    if (!failing_with(Exit::BadArgument, [&] { return parse_options(argc, argv, options); })) {
      return Exit::Success;
    }
    // What the model prints must not get into the JSON.
    jit::setPrintHandler([](const std::string& line) { std::cerr << line; });
    const Findings findings = Command(options).run();
    print(findings, options.json);
    if (!std::cout.flush()) throw Failure("Cannot write to standard output", Exit::BadFile);
    return findings.agrees() ? Exit::Success : Exit::Differs;
  } catch (const Failure& failure) {
    print_error(failure.what(), failure.code, options.json);
    return failure.code;
  }
}

}  // namespace
}  // namespace glow::run

// NOLINTNEXTLINE(bugprone-exception-escape): only printing can still throw, when memory runs out.
int main(int argc, char** argv) { return static_cast<int>(glow::run::run(argc, argv)); }
