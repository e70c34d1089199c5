// Lets Ctrl-C end a compilation early.
#pragma once

#include <exception>

namespace glow {

struct Interrupted : std::exception {
  const char* what() const noexcept override { return "its compilation was interrupted"; }
};

// While one exists, `poll_interrupts` may throw on its thread.
class Interruptible {
 public:
  // Tells whether the user wants the calling thread back. It may block, as for Python's GIL.
  using Check = bool (*)();
  static void set_check(Check check);

  Interruptible();
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;
  ~Interruptible();
};

// Throws Interrupted. The caller holds no lock but those that let one thread compile at a time.
void poll_interrupts();

}  // namespace glow
