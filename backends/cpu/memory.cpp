#include "backends/cpu/memory.h"

#include <algorithm>
#include <vector>

#include "torch_glow/runtime/mutex.h"
#include "torch_glow/runtime/pages.h"

namespace glow::cpu {
namespace {

// An arena that is outgrown grows by at least this part, so that a sequence which gets longer with
// each call seldom needs fresh pages.
constexpr int64_t kGrowthPart = 8;

struct Idle {
  Mutex mutex;
  std::vector<ArenaPool::Arena> arenas;  // The one that was used last is at the end.
};

// Never destroyed, since a daemon thread may still run while the process exits.
// Made on loading, since a child of fork would wait for ever for a half-made local static.
Idle& idle = *new Idle;

}  // namespace

ArenaPool::~ArenaPool() {
  const std::lock_guard lock(idle.mutex);
  alive_.reset();
  std::erase_if(idle.arenas, [](const Arena& arena) { return arena.maker.expired(); });
}

ArenaPool::Arena ArenaPool::take(int64_t bytes) {
  Arena arena;
  {
    const std::lock_guard lock(idle.mutex);
    if (!idle.arenas.empty()) {
      arena = std::move(idle.arenas.back());
      idle.arenas.pop_back();
    }
  }
  if (arena.bytes >= bytes) return arena;
  bytes = lasting_bytes(std::max(bytes, arena.bytes + arena.bytes / kGrowthPart));
  arena = {};
  return {allocate_lasting(host_, bytes), bytes, alive_};
}

void ArenaPool::give_back(Arena arena) {
  const std::lock_guard lock(idle.mutex);
  if (!arena.maker.expired()) idle.arenas.push_back(std::move(arena));
}

}  // namespace glow::cpu
