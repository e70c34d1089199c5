#include "torch_glow/runtime/mutex.h"

#include <pthread.h>

#include <atomic>
#include <bit>
#include <chrono>
#include <thread>
#include <utility>

namespace glow {
namespace {

constinit std::mutex listing;
constinit Mutex* newest = nullptr;
constinit std::atomic<Mutex::Lender> lender = nullptr;

void wait_briefly() { std::this_thread::sleep_for(std::chrono::microseconds(100)); }

}  // namespace

const int Mutex::fork_handlers = pthread_atfork(before_fork, after_fork, after_fork);

Mutex::Mutex() {
  const std::scoped_lock lock(listing);
  older_ = std::exchange(newest, this);
  if (older_ != nullptr) older_->newer_ = this;
}

Mutex::~Mutex() {
  const std::scoped_lock lock(listing);
  (newer_ != nullptr ? newer_->older_ : newest) = older_;
  if (older_ != nullptr) older_->newer_ = newer_;
}

void Mutex::set_lender(Lender lend) { lender = lend; }

// All or none, so that it needs no order among them and never holds up a holder or its workers.
bool Mutex::try_lock_all() {
  listing.lock();
  for (Mutex* each = newest; each != nullptr; each = each->older_) {
    if (each->try_lock()) continue;
    unlock_up_to(each);
    return false;
  }
  return true;
}

void Mutex::unlock_up_to(const Mutex* end) {
  for (Mutex* each = newest; each != end; each = each->older_) each->unlock();
  listing.unlock();
}

void Mutex::before_fork() {
  // Lending also lets threads start new work, so it gets ever rarer, until all work ends between.
  for (uint64_t attempt = 1; !try_lock_all(); ++attempt) {
    if (const Lender lend = lender; lend != nullptr && std::has_single_bit(attempt)) {
      lend(wait_briefly);
    } else {
      wait_briefly();
    }
  }
}

void Mutex::after_fork() { unlock_up_to(nullptr); }

}  // namespace glow
