#pragma once

#include <functional>
#include <mutex>

namespace glow {

// A mutex that a child of `fork` finds unlocked, with what it guards in one piece: a fork waits for
// a moment when no thread holds any. Locking costs no more than with std::mutex. A thread must not
// fork while it holds one.
class Mutex {
 public:
  Mutex();
  Mutex(const Mutex&) = delete;
  Mutex& operator=(const Mutex&) = delete;
  ~Mutex();

  void lock() { mutex_.lock(); }
  bool try_lock() { return mutex_.try_lock(); }
  void unlock() { mutex_.unlock(); }

  // The forking thread may have something that a holder needs, such as Python's GIL. Now and then
  // it waits through `lend`, which must call its argument with that let go.
  using Lender = void (*)(const std::function<void()>& wait);
  static void set_lender(Lender lend);

 private:
  static bool try_lock_all();
  static void unlock_up_to(const Mutex* end);
  static void before_fork();
  static void after_fork();
  static const int fork_handlers;

  std::mutex mutex_;
  Mutex* newer_ = nullptr;
  Mutex* older_ = nullptr;
};

}  // namespace glow
