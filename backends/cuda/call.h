#pragma once

#include "backends/cuda/program.h"
#include "torch_glow/kernels/layouts.h"
#include "torch_glow/runtime/devices.h"

namespace glow::cuda {

using Memory = std::shared_ptr<std::byte>;

// For each input index of a graph.
std::vector<Footprint> input_footprints(const Graph& graph);

// One call on the caller's current stream. It holds the memory that only this call uses.
class Call {
 public:
  // `on_host` says where the caller's tensors are.
  Call(const Gpu& gpu, const Devices& devices, bool on_host);

  Memory allocate(int64_t bytes) const { return devices_.allocate(gpu_.index, bytes); }
  void share(const Memory& memory) const { devices_.share(gpu_.index, memory); }
  void* keep(Memory memory) { return kept_.emplace_back(std::move(memory)).get(); }

  // A copy on the device, which points at the first element and has it aligned.
  Memory copy_of(const void* first, Footprint footprint, bool from_host) const;
  Memory copy_of(const std::vector<std::byte>& table) const {
    return copy_of(table.data(), {0, std::ssize(table)}, true);
  }

  // Where a program reads or writes one of the caller's tensors: in place if it can.
  void* input(const Program::Base& base, const void* first, Footprint footprint);
  void* output(const Program::Base& base, void* target);

  // Queues the copies to the outputs, and waits if the caller needs to. Returns whether the Bools
  // at `checks` hold. Under a capture nothing can be waited for, and they are taken to.
  bool finish(const void* checks, int64_t count);

  Handle stream;
  bool is_captured = false;  // The caller is recording the stream into a graph.

 private:
  struct Delivery {
    void *target = nullptr, *source = nullptr;
    int64_t bytes = 0;
  };
  bool is_usable(const Program::Base& base, const void* address) const;

  const Gpu& gpu_;
  const Devices& devices_;
  bool on_host_;
  ContextScope scope_;
  std::vector<Memory> kept_;
  std::vector<Delivery> deliveries_;
};

}  // namespace glow::cuda
