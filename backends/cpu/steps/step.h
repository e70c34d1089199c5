#pragma once

#include <algorithm>
#include <atomic>
#include <map>
#include <memory>
#include <utility>

#include "backends/cpu/codegen/functions.h"
#include "torch_glow/kernels/parameters.h"
#include "torch_glow/kernels/schedule.h"

namespace glow::cpu {

struct Range {
  int64_t begin = 0, end = 0;
  int64_t size() const { return end - begin; }
};

// Part `i` of `count` nearly equal parts of [0, total); the longer ones come first.
constexpr Range part_of(int64_t total, int64_t count, int64_t i) {
  const int64_t base = total / count, extra = total % count;
  return {i * base + std::min(i, extra), (i + 1) * base + std::min(i + 1, extra)};
}

// An odd number of cache lines, so that equal steps spread over the cache's sets.
constexpr int64_t staggered(int64_t bytes) { return (ceil_div(bytes, 64) | 1) * 64; }

// One share of a step.
struct Worker {
  int rank = 0, size = 1;
  int64_t phase = 0;
  std::byte* const* slots = nullptr;
  std::byte* scratch = nullptr;  // Its own.
  // Set when a fast algorithm has met data that it gets wrong. The run then stops early.
  std::atomic<bool>* spoiled = nullptr;
  int64_t scratch_stride = 0;
  // If given, a Scatter or a BagSum sets it when an index is out of range.
  std::atomic<bool>* strayed = nullptr;

  // What another share has left in its scratch memory in an earlier phase is still there.
  std::byte* scratch_of(int share) const { return scratch + (share - rank) * scratch_stride; }
  Range share(int64_t total) const { return part_of(total, size, rank); }
};

// A kernel, ready to run. For each of its phases, every worker calls `run` and does its share.
class Step {
 public:
  virtual ~Step() = default;
  virtual void run(const Worker& worker) const = 0;

  int64_t scratch_bytes = 0;
  int64_t cycles = 0;  // An estimate for all phases, on one core.
  int64_t phases = 1;
  int64_t most_shares = INT64_MAX;
};

struct SparseMatrix;
// By the node that is a product's second operand.
using SparseOperands = std::map<NodeId, std::shared_ptr<const SparseMatrix>>;

// What steps are made with.
struct StepContext {
  Jit& jit;
  // Null for kernels that run too seldom to be worth code of their own.
  NumberHistory* history = nullptr;
  SparseOperands sparse;

  // Null for a kernel that is not a product with sparse weights.
  std::shared_ptr<const SparseMatrix> sparse_weights(const Kernel& kernel) const;

  struct Bound {
    BodySpec spec;
    std::vector<int64_t> parameters;
  };
  // With `all_sizes`, layers that differ only in size share their code.
  Bound generalize(const Body& body, bool all_sizes) const;
};

// Whether a kernel is a convolution with narrow groups, which the depthwise step runs.
bool is_narrow(const Kernel& kernel, const Target& target);

// For one kernel, or for several that join; the step then takes their slots one after another.
std::unique_ptr<Step> make_step(std::span<const Kernel> kernels, const StepContext& context);

std::unique_ptr<Step> make_loop_step(const Kernel& kernel, const StepContext& context);
std::unique_ptr<Step> make_joint_step(std::span<const Kernel> kernels, const StepContext& context);
std::unique_ptr<Step> make_product_step(const Kernel& kernel, const StepContext& context);
std::unique_ptr<Step> make_winograd_step(const Kernel& kernel, const StepContext& context);

std::unique_ptr<Step> make_attention_step(const Kernel& kernel, const StepContext& context);
std::unique_ptr<Step> make_recurrence_step(const Kernel& kernel, const StepContext& context);
std::unique_ptr<Step> make_scan_step(const Kernel& kernel, const StepContext& context);
std::unique_ptr<Step> make_sort_step(const Kernel& kernel, const StepContext& context);
std::unique_ptr<Step> make_scatter_step(const Kernel& kernel, const StepContext& context);

}  // namespace glow::cpu
