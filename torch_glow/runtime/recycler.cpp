#include "torch_glow/runtime/recycler.h"

#include <array>
#include <atomic>
#include <cstdlib>
#include <utility>

// The linker's --wrap sends this library's own calls of operator new(size_t) and operator
// delete(void*, size_t) here, and gives the real ones these names. No other code is affected.
void* real_new(size_t bytes) asm("__real__Znwm");
void real_delete(void* block, size_t bytes) noexcept asm("__real__ZdlPvm");
void* recycling_new(size_t bytes) asm("__wrap__Znwm");
void recycling_delete(void* block, size_t bytes) noexcept asm("__wrap__ZdlPvm");

namespace glow {

struct SpareBlocks {
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t kLargest = 0;  // Reuse would hide a use after free.
#else
  static constexpr size_t kLargest = 512;
#endif

  SpareBlocks() = default;
  SpareBlocks(const SpareBlocks&) = delete;
  SpareBlocks& operator=(const SpareBlocks&) = delete;
  ~SpareBlocks() {
    for (size_t bytes = 0; bytes <= kLargest; ++bytes) {
      while (void* block = take(bytes)) real_delete(block, bytes);
      std::free(static_cast<void*>(piles[bytes].blocks));
    }
  }

  void* take(size_t bytes) {
    if (bytes > kLargest || piles[bytes].count == 0) return nullptr;
    Pile& pile = piles[bytes];
    // A model's run between two plans has pushed the blocks out of the caches.
    if (pile.count > kLookAhead) __builtin_prefetch(pile.blocks[pile.count - kLookAhead], 1);
    total -= bytes;
    return pile.blocks[--pile.count];
  }

  bool keep(void* block, size_t bytes) {
    if (block == nullptr || bytes > kLargest) return false;
    Pile& pile = piles[bytes];
    if (pile.count == pile.room && !pile.grow()) return false;
    pile.blocks[pile.count++] = block;
    total += bytes;
    return true;
  }

  // The blocks of one size. A vector would come back here for its own memory.
  struct Pile {
    bool grow() {
      const size_t more = 2 * room + 64;
      void* grown = std::realloc(static_cast<void*>(blocks), more * sizeof(void*));
      if (grown == nullptr) return false;
      blocks = static_cast<void**>(grown);
      room = more;
      return true;
    }

    void** blocks = nullptr;
    size_t count = 0, room = 0;
  };
  static constexpr size_t kLookAhead = 8;

  std::array<Pile, kLargest + 1> piles{};
  size_t total = 0;
};

namespace {

// A model of 30 transformer layers leaves 5 MB.
constexpr size_t kMostPassedOn = 16 << 20;

std::atomic<SpareBlocks*> passed_on = nullptr;
thread_local SpareBlocks* in_use = nullptr;

}  // namespace

Recycler::Recycler() : outer_(in_use) {
  SpareBlocks* blocks = passed_on.exchange(nullptr);
  in_use = blocks != nullptr ? blocks : new SpareBlocks;
}

Recycler::~Recycler() {
  SpareBlocks* blocks = std::exchange(in_use, outer_);
  delete (blocks->total <= kMostPassedOn ? passed_on.exchange(blocks) : blocks);
}

}  // namespace glow

void* recycling_new(size_t bytes) {
  glow::SpareBlocks* blocks = glow::in_use;
  void* block = blocks != nullptr ? blocks->take(bytes) : nullptr;
  return block != nullptr ? block : real_new(bytes);
}

void recycling_delete(void* block, size_t bytes) noexcept {
  glow::SpareBlocks* blocks = glow::in_use;
  if (blocks == nullptr || !blocks->keep(block, bytes)) real_delete(block, bytes);
}
