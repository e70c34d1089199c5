#include "torch_glow/runtime/interrupts.h"

#include <atomic>

namespace glow {
namespace {

constinit std::atomic<Interruptible::Check> installed_check = nullptr;
thread_local int open_scopes = 0;

}  // namespace

void Interruptible::set_check(Check check) { installed_check = check; }

Interruptible::Interruptible() { ++open_scopes; }

Interruptible::~Interruptible() { --open_scopes; }

void poll_interrupts() {
  const Interruptible::Check check = installed_check;
  if (open_scopes > 0 && check != nullptr && check()) throw Interrupted();
}

}  // namespace glow
