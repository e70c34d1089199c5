// Running folds along lines, of which a bundle goes side by side.
#pragma once

#include "backends/cpu/jit.h"
#include "torch_glow/ir/graph.h"

namespace glow::cpu {

// A bundle of more vectors than the first number keeps its state in memory.
inline constexpr int64_t kMostScanVectors = 4, kMostScanLines = 256;

struct ScanSpec {
  op::Scan scan;
  DType from = DType::F32, to = DType::F32;
  // A bundle takes `vectors` of `width` lines that are neighbours in memory. If that is 0, it takes
  // as many as its span needs.
  int width = 1, vectors = 1;
  // A bundle is instead one line without gaps, which is taken `width` elements at a time.
  bool along = false;
  int short_length = 0;  // If given, such a line has this length, and its loop is unrolled.
  // If given, a bundle is instead `width` lines without gaps, of which so many elements at a time
  // are transposed in registers. If they have a `short_length` too, each follows the one before.
  int run = 0;
  bool prefetches = false;  // Whether such a bundle fetches the next, whose lines follow its own.
  bool long_lines = false;  // Whether a position needs more than 31 bits.
};

// Bundle i has `span` of the `breadth` lines. The last one starts early, so as to be full.
struct ScanArguments {
  const std::byte* in = nullptr;
  std::byte* out = nullptr;
  int64_t length = 0, breadth = 0, span = 0;
  int64_t in_along = 0, out_along = 0, in_across = 0, out_across = 0;  // In elements.
  int64_t begin = 0, end = 0;
};

Function<ScanArguments> scan_function(Jit& jit, const ScanSpec& spec);

}  // namespace glow::cpu
