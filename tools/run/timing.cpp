#include "tools/run/timing.h"

#include <algorithm>
#include <chrono>
#include <future>
#include <latch>
#include <utility>
#include <vector>

namespace glow::run {
namespace {

using Clock = std::chrono::steady_clock;

// TorchScript's executor profiles one call and optimises in the next.
constexpr int kWarmCalls = 3;

double milliseconds(Clock::duration span) {
  return std::chrono::duration<double, std::milli>(span).count();
}

struct Client {
  std::vector<float> calls;
  Clock::time_point start, end;
};

Client run_client(double seconds, const std::function<Call()>& make_call, std::latch& warm) {
  Call call;
  try {
    call = make_call();
    for (int i = 0; i < kWarmCalls; ++i) call();
  } catch (...) {
    warm.count_down();
    throw;
  }
  warm.arrive_and_wait();
  Client client;
  client.start = client.end = Clock::now();
  do {
    call();
    const Clock::time_point before = std::exchange(client.end, Clock::now());
    client.calls.push_back(static_cast<float>(milliseconds(client.end - before)));
  } while (milliseconds(client.end - client.start) < seconds * 1000);
  return client;
}

}  // namespace

double milliseconds_of(const Call& call) {
  const Clock::time_point start = Clock::now();
  call();
  return milliseconds(Clock::now() - start);
}

Timing time_clients(int clients, double seconds, const std::function<Call()>& make_call) {
  std::latch warm(clients);
  const auto client = [&] { return run_client(seconds, make_call, warm); };
  std::vector<std::future<Client>> others;
  try {
    while (std::ssize(others) + 1 < clients)
      others.push_back(std::async(std::launch::async, client));
  } catch (...) {
    warm.count_down(clients - std::ssize(others));
    throw;
  }
  Client all = client();
  for (std::future<Client>& pending : others) {
    const Client other = pending.get();
    all.calls.insert(all.calls.end(), other.calls.begin(), other.calls.end());
    all.start = std::min(all.start, other.start);
    all.end = std::max(all.end, other.end);
  }
  std::ranges::sort(all.calls);
  const int64_t count = std::ssize(all.calls);
  return {
      .calls = count,
      .median_ms = all.calls[count / 2],
      .p90_ms = all.calls[count * 9 / 10],
      .min_ms = all.calls[0],
      .calls_per_second = 1000 * static_cast<double>(count) / milliseconds(all.end - all.start)};
}

}  // namespace glow::run
