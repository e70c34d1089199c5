#pragma once

#include <atomic>
#include <cstdint>

namespace glow {

// The process-wide counters behind `torch_glow.stats()`.
#define GLOW_COUNTERS(X)                                                       \
  X(compiled_runs)    /* group calls that a backend ran */                     \
  X(fallback_runs)    /* group calls that PyTorch ran */                       \
  X(differing_runs)   /* group calls whose results differed from PyTorch's */  \
  X(graph_replays)    /* launches of a CUDA graph */                           \
  X(plans_compiled)   /* lowerings of a group for one kind of input */         \
  X(kernels_compiled) /* machine code generated, and not taken from a cache */ \
  X(weights_prepared) /* times that a weight was folded or packed */

struct Counters {
#define GLOW_FIELD(name) std::atomic<int64_t> name{0};
  GLOW_COUNTERS(GLOW_FIELD)
#undef GLOW_FIELD
};

extern Counters counters;

}  // namespace glow
