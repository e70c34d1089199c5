#include "torch_glow/runtime/stack.h"

#include <pthread.h>
#include <ucontext.h>

#include <exception>
#include <span>
#include <utility>

#include "torch_glow/runtime/guarded_blocks.h"

namespace glow {
namespace {

struct Errand {
  const std::function<void()>& action;
  std::exception_ptr failure;
};

thread_local std::span<std::byte> current_stack;
thread_local Errand* next_errand = nullptr;

std::span<std::byte> stack_of_thread() {
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return {};
  void* start = nullptr;
  size_t bytes = 0;
  pthread_attr_getstack(&attributes, &start, &bytes);
  pthread_attr_destroy(&attributes);
  return {static_cast<std::byte*>(start), bytes};
}

// 0 on a stack that we know nothing of, such as a fiber's.
int64_t stack_left() {
  if (current_stack.empty()) current_stack = stack_of_thread();
  const uintptr_t left = reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) -
                         reinterpret_cast<uintptr_t>(current_stack.data());
  return left < current_stack.size() ? static_cast<int64_t>(left) : 0;
}

void run_next_errand() {
  Errand& errand = *next_errand;
  try {
    errand.action();
  } catch (const std::exception&) {
    errand.failure = std::current_exception();
  }
}

}  // namespace

void with_stack(int64_t bytes, const std::function<void()>& action) {
  if (stack_left() >= bytes) return action();
  // Calls within this one then find enough. Pages that are not touched take no memory.
  const GuardedBlocks stack(2 * bytes, 1, GuardedBlocks::Edge::Start);
  Errand errand{action};
  ucontext_t caller, callee;
  getcontext(&callee);
  callee.uc_stack = {.ss_sp = stack.first(), .ss_size = static_cast<size_t>(2 * bytes)};
  callee.uc_link = &caller;
  makecontext(&callee, run_next_errand, 0);
  const auto outer = std::exchange(current_stack, {stack.first(), callee.uc_stack.ss_size});
  next_errand = &errand;
  swapcontext(&caller, &callee);
  next_errand = nullptr;
  current_stack = outer;
  if (errand.failure) std::rethrow_exception(errand.failure);
}

}  // namespace glow
