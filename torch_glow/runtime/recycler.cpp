#include "torch_glow/runtime/recycler.h"

#include <array>
#include <atomic>
#include <cstring>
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
    }
  }

  void* take(size_t bytes) {
    void* block = bytes <= kLargest ? last[bytes] : nullptr;
    if (block == nullptr) return nullptr;
    std::memcpy(static_cast<void*>(&last[bytes]), block, sizeof(void*));
    // A model's run between two plans has pushed the blocks out of the caches.
    __builtin_prefetch(last[bytes]);
    total -= bytes;
    return block;
  }

  bool keep(void* block, size_t bytes) {
    if (block == nullptr || bytes < sizeof(void*) || bytes > kLargest) return false;
    std::memcpy(block, static_cast<const void*>(&last[bytes]), sizeof(void*));
    last[bytes] = block;
    total += bytes;
    return true;
  }

  // For each size, the block that was kept last. A block starts with the address of the one before.
  std::array<void*, kLargest + 1> last{};
  size_t total = 0;
};

namespace {

constexpr size_t kMostPassedOn = 4 << 20;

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
