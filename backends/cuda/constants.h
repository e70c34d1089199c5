// What stays on the device from call to call.
#pragma once

#include "backends/cuda/call.h"

namespace glow::cuda {

using Inputs = std::span<const void* const>;

// A value that never changes: a folded weight, a table, or the copy of a frozen weight from the
// host. The first call that needs it makes it, and any stream may then read it.
class Constant {
 public:
  using Maker = std::function<Memory(Call&, Inputs)>;
  explicit Constant(Maker make) : make_(std::move(make)) {}

  // Ready for work that the call queues from here on. Unless the call is captured, the address
  // serves later calls on that stream too.
  void* address(Call& call, Inputs inputs);

 private:
  Maker make_;
  std::mutex mutex_;
  Memory data_;
  Handle stream_ = nullptr;  // On which it was made.
  Owned made_{nullptr, nullptr};
};

// Computes the one output of a graph of frozen weights.
Constant::Maker folding(const Graph& graph, const StepContext& context);

// The copy of a live weight from the host, for one stream. Comparing the weight with what was sent
// is cheaper than sending it again.
class Mirror {
 public:
  void* address(const Call& call, const void* first, Footprint footprint);

 private:
  std::vector<std::byte> sent_;
  int64_t before_ = 0;
  Memory data_;
};

}  // namespace glow::cuda
