// Puts several GPUs behind one compiler, each with its own copy of the weights.
#include "backends/cuda/backend.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <numeric>

#include "backends/cuda/compiler.h"
#include "backends/cuda/gpu.h"
#include "torch_glow/passes/split_rows.h"
#include "torch_glow/runtime/tasks.h"

namespace glow::cuda {
namespace {

using Inputs = std::span<const void* const>;

struct Replica {
  Gpu* gpu = nullptr;
  std::shared_ptr<const Executable> executable;

  // A call on CPU tensors returns when the GPU has finished.
  bool run(Inputs inputs, std::span<void* const> outputs, int threads) const {
    ++gpu->running_calls;
    const auto leave = [](Gpu* left) { --left->running_calls; };
    const std::unique_ptr<Gpu, decltype(leave)> running(gpu);
    return executable->run(inputs, outputs, threads);
  }
};

class Replicas : public Executable {
 public:
  explicit Replicas(std::vector<Replica> replicas) : replicas_(std::move(replicas)) {}
  std::vector<KernelInfo> kernels() const final { return replicas_[0].executable->kernels(); }

 protected:
  std::vector<Replica> replicas_;
};

class Alternatives final : public Replicas {
 public:
  using Replicas::Replicas;

  bool run(Inputs inputs, std::span<void* const> outputs, int threads) const override {
    const auto load = [](const Replica& replica) { return replica.gpu->running_calls.load(); };
    return std::ranges::min_element(replicas_, {}, load)->run(inputs, outputs, threads);
  }

  void prepare(Inputs inputs, int threads) const override {
    for (const Replica& replica : replicas_) replica.executable->prepare(inputs, threads);
  }
};

class Shares final : public Replicas {
 public:
  Shares(const Host& host, std::vector<Replica> replicas, std::vector<RowPart> parts)
      : Replicas(std::move(replicas)), host_(host), parts_(std::move(parts)) {
    for (RowPart& part : parts_) part.graph = {};
  }

  // Copies from and to pageable memory block their thread, so each GPU has one of its own.
  bool run(Inputs inputs, std::span<void* const> outputs, int threads) const override {
    std::atomic<bool> held = true;
    run_tasks(host_, static_cast<int>(parts_.size()), parts_.size(), [&](size_t i) {
      std::vector<void*> targets;
      for (const auto& [output, offset] : parts_[i].outputs)
        targets.push_back(static_cast<std::byte*>(outputs[output]) + offset);
      if (!replicas_[i].run(inputs_of(parts_[i], inputs), targets, threads)) held = false;
    });
    return held;
  }

  void prepare(Inputs inputs, int threads) const override {
    for (size_t i = 0; i < parts_.size(); ++i)
      replicas_[i].executable->prepare(inputs_of(parts_[i], inputs), threads);
  }

 private:
  static std::vector<const void*> inputs_of(const RowPart& part, Inputs whole) {
    std::vector<const void*> inputs(whole.begin(), whole.begin() + part.first_more_input);
    for (const auto& [input, offset] : part.more_inputs)
      inputs.push_back(static_cast<const std::byte*>(whole[input]) + offset);
    return inputs;
  }

  const Host& host_;
  std::vector<RowPart> parts_;
};

class ReplicatedCompiler final : public Compiler {
 public:
  ReplicatedCompiler(const Host& host, const Devices& devices, Replication replication)
      : host_(host), devices_(devices), replication_(std::move(replication)) {
    std::vector<int>& allowed = replication_.allowed;
    if (!allowed.empty()) return;
    allowed.resize(gpu_count());
    std::iota(allowed.begin(), allowed.end(), 0);
  }

  std::shared_ptr<const Executable> compile(const Graph& graph) override {
    return compile_at(graph, {});
  }

  std::shared_ptr<const Executable> compile_at(const Graph& graph,
                                               const Placement& placement) override {
    std::vector<int> gpus = replication_.allowed;
    const bool on_host = placement.device == Placement::kHost;
    const auto home = std::ranges::find(gpus, on_host ? devices_.current() : placement.device);
    if (!on_host) {
      decline_unless(home != gpus.end(), "cuda:", placement.device, " is not an available device");
      return compiler_for(placement.device).compile_at(graph, placement);
    }
    std::ranges::rotate(gpus, home);
    gpus.resize(std::min<size_t>(gpus.size(), replication_.count));
    std::vector<RowPart> parts;
    if (replication_.saturate) parts = split_rows(graph, std::ssize(gpus));
    if (!parts.empty()) gpus.resize(parts.size());

    std::vector<Replica> replicas;
    for (const int gpu : gpus) {
      const Graph& share = parts.empty() ? graph : parts[replicas.size()].graph;
      replicas.push_back({&Gpu::at(gpu), compiler_for(gpu).compile_at(share, placement)});
    }
    if (parts.empty()) return std::make_shared<Alternatives>(std::move(replicas));
    return std::make_shared<Shares>(host_, std::move(replicas), std::move(parts));
  }

 private:
  Compiler& compiler_for(int gpu) {
    std::unique_ptr<Compiler>& compiler = compilers_[gpu];
    if (!compiler) compiler = make_gpu_compiler(host_, devices_, gpu);
    return *compiler;
  }

  const Host& host_;
  const Devices& devices_;
  Replication replication_;
  std::map<int, std::unique_ptr<Compiler>> compilers_;
};

}  // namespace

void expect_libraries() {
  driver();
  nvrtc();
}

std::string details() {
  int major = 0, minor = 0, version = 0;
  const auto has = [](const auto& ask) {
    try {
      return ask() == 0;
    } catch (const Unsupported&) {
      return false;
    }
  };
  const bool has_nvrtc = has([&] { return nvrtc().nvrtcVersion(&major, &minor); });
  std::string compiler = has_nvrtc ? text("NVRTC ", major, '.', minor) : "no NVRTC";
  if (!has([&] { return driver().cuDriverGetVersion(&version); })) return compiler;
  return text(compiler, ", driver for CUDA ", version / 1000, '.', version % 1000 / 10,
              blas() != nullptr ? ", " : ", no ", "cuBLASLt", dnn() != nullptr ? ", " : ", no ",
              "cuDNN");
}

std::unique_ptr<Compiler> make_compiler(const Host& host, const Devices& devices,
                                        Replication replication) {
  expect_libraries();
  return std::make_unique<ReplicatedCompiler>(host, devices, std::move(replication));
}

}  // namespace glow::cuda
