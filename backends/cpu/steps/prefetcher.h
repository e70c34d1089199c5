#pragma once

#include <cstddef>
#include <cstdint>

#include "torch_glow/ir/types.h"

namespace glow::cpu {

// Runs of memory, at even distances.
struct Region {
  const std::byte* start = nullptr;
  int64_t runs = 0, bytes = 0, stride = 0;
};

// Fetches a region into the second-level cache, a part in each of a number of turns.
class Prefetcher {
 public:
  Prefetcher(Region region, int64_t turns) : left_(region) {
    if (left_.stride == left_.bytes && left_.runs > 0)
      left_ = {left_.start, 1, left_.runs * left_.bytes};
    const auto skew =
        static_cast<int64_t>((reinterpret_cast<uintptr_t>(left_.start) | left_.stride) % kLine);
    // A run that starts within a line may reach into one more.
    if (skew != 0) left_.bytes += kLine - 1;
    lines_ = ceil_div(left_.runs * ceil_div(left_.bytes, kLine), turns);
  }

  void take_turn() {
    for (int64_t lines = lines_; lines > 0 && left_.runs > 0;) {
      const int64_t count = std::min(lines, ceil_div(left_.bytes - done_, kLine));
      for (int64_t i = 0; i < count; ++i) __builtin_prefetch(left_.start + done_ + i * kLine, 0, 2);
      lines -= count;
      done_ += count * kLine;
      if (done_ < left_.bytes) return;
      done_ = 0;
      left_.start += left_.stride;
      --left_.runs;
    }
  }

 private:
  static constexpr int64_t kLine = 64;

  Region left_;
  int64_t lines_ = 0, done_ = 0;  // Of a turn; and the bytes of the first run that are behind.
};

}  // namespace glow::cpu
