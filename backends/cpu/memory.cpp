#include "backends/cpu/memory.h"

#include <sys/mman.h>

#include "torch_glow/ir/types.h"

namespace glow::cpu {
namespace {

constexpr int64_t kHugePage = 2 << 20;

}  // namespace

std::shared_ptr<std::byte> allocate_lasting(const Host& host, int64_t bytes) {
  if (bytes < kHugePage / 2) return host.allocate(bytes);
  // The slack before the first huge page is never touched, and so takes no memory.
  const int64_t length = std::max(bytes, (bytes + kHugePage / 2) / kHugePage * kHugePage);
  std::shared_ptr<std::byte> block = host.allocate(length + kHugePage);
  std::byte* start = block.get() + (-reinterpret_cast<uintptr_t>(block.get()) % kHugePage);
  madvise(start, length / kHugePage * kHugePage, MADV_HUGEPAGE);
  return {block, start};
}

ArenaPool::Arena ArenaPool::take(int64_t bytes) {
  Arena arena;
  {
    const std::lock_guard lock(mutex_);
    if (!idle_.empty()) {
      arena = std::move(idle_.back());
      idle_.pop_back();
    }
  }
  if (arena.bytes >= bytes) return arena;
  arena = {};
  return {allocate_lasting(host_, bytes), bytes};
}

void ArenaPool::give_back(Arena arena) {
  const std::lock_guard lock(mutex_);
  idle_.push_back(std::move(arena));
}

}  // namespace glow::cpu
