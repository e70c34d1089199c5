#pragma once

#include <cstdint>
#include <functional>

namespace glow::run {

struct Timing {
  int64_t calls = 0;
  double median_ms = 0, p90_ms = 0, min_ms = 0, calls_per_second = 0;
};

using Call = std::function<void()>;

double milliseconds_of(const Call& call);

// Each client is a thread that gets its call from `make_call`, warms it up, and then repeats it for
// this long, at least once. The first client is the calling thread. An exception is passed on.
Timing time_clients(int clients, double seconds, const std::function<Call()>& make_call);

}  // namespace glow::run
