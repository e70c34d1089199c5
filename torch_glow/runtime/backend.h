#pragma once

#include <memory>
#include <span>
#include <vector>

#include "torch_glow/ir/error.h"
#include "torch_glow/ir/graph.h"
#include "torch_glow/kernels/info.h"
#include "torch_glow/runtime/host.h"

namespace glow {

// The first elements of a graph's first inputs, which are frozen and on the host.
using FrozenInputs = std::span<const void* const>;

// An output that the caller will copy over an input of the same type and strides.
struct Update {
  int64_t input = 0, output = 0;
};

// Where the inputs and outputs of a graph's runs are, and what PyTorch's switches allow there.
struct Placement {
  static constexpr int kHost = -1;

  int device = kHost;  // Or the index of a CUDA device.
  // Whether F32 operands of matmuls, and of convolutions, may be rounded to TF32.
  bool tf32_matmul = false, tf32_conv = false;
  bool deterministic = false;       // Equal inputs must give equal bits.
  FrozenInputs frozen;              // May be read only until `compile_at` returns.
  std::span<const Update> updates;  // Likewise.
};

// A graph compiled for fixed shapes. Any number of threads may run it at once.
class Executable : public std::enable_shared_from_this<Executable> {
 public:
  virtual ~Executable() = default;

  // inputs[i] points at the first element of the Input with index i, and outputs[i] at a buffer
  // for the graph's output i that overlaps nothing else. Pointers are aligned to their element
  // size. Returns false if one of the graph's checks failed, and the outputs then mean nothing.
  // On a device the work may only have been queued, on the caller's current stream.
  [[nodiscard]] virtual bool run(std::span<const void* const> inputs,
                                 std::span<void* const> outputs, int threads) const = 0;

  // Does ahead what a first run would have to, such as packing the weights among these inputs.
  virtual void prepare(std::span<const void* const> /*inputs*/, int /*threads*/) const {}

  // The outputs among the placement's updates that a run may be given their input's memory for,
  // although they then overlap it. A run that fails leaves that memory as it was.
  virtual std::vector<int64_t> outputs_in_place() const { return {}; }

  // In the order in which a call runs them.
  virtual std::vector<KernelInfo> kernels() const = 0;
};

// Hears of the kernels that a run goes through, on the thread that called it. A step is a kernel
// together with those that join it.
class KernelWatcher {
 public:
  virtual ~KernelWatcher() = default;

  // This executable's steps follow. A run may hand its work on to others.
  virtual void start(const Executable& executable) = 0;
  // The step before has ended.
  virtual void begin(size_t step) noexcept = 0;
  virtual void end() noexcept = 0;

  // A step on a device ends when it has run, and not when it has been queued.
  bool wants_times = false;

  // The watcher of this thread's runs, if there is one.
  static constinit thread_local KernelWatcher* active;
};

// Compiles the graphs that one group, with one set of weights, is lowered to. They share packed
// weights, found by input index, and sizes that differ among them become run-time arguments. One
// thread compiles at a time. An executable may outlive its compiler.
class Compiler {
 public:
  virtual ~Compiler() = default;
  // Throws Unsupported for a graph that the backend cannot run.
  virtual std::shared_ptr<const Executable> compile(const Graph& graph) = 0;
  // The same for tensors that may be on a device, which only some backends can reach.
  virtual std::shared_ptr<const Executable> compile_at(const Graph& graph,
                                                       const Placement& placement) {
    decline_unless(placement.device == Placement::kHost, "a tensor is not on the CPU");
    return compile(graph);
  }
};

// A backend is one function of this type.
using MakeCompiler = std::unique_ptr<Compiler> (*)(const Host& host);

}  // namespace glow
