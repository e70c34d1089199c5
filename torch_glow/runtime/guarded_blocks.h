#pragma once

#include <cstddef>
#include <cstdint>

namespace glow {

// Equal blocks of fresh memory, each between two pages that fault on any access.
class GuardedBlocks {
 public:
  // Which end of a block touches its guard.
  enum class Edge : uint8_t { Start, End };

  // Throws std::bad_alloc if the system will not promise that much.
  GuardedBlocks(int64_t bytes, int64_t count, Edge edge);
  GuardedBlocks(const GuardedBlocks&) = delete;
  GuardedBlocks& operator=(const GuardedBlocks&) = delete;
  ~GuardedBlocks();

  std::byte* first() const { return first_; }
  int64_t stride() const { return stride_; }

 private:
  void* mapping_;
  size_t mapped_bytes_;
  std::byte* first_;
  int64_t stride_;
};

}  // namespace glow
