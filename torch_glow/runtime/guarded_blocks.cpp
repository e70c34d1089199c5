#include "torch_glow/runtime/guarded_blocks.h"

#include <sys/mman.h>
#include <unistd.h>

#include <new>

#include "torch_glow/ir/types.h"

namespace glow {

GuardedBlocks::GuardedBlocks(int64_t bytes, int64_t count, Edge edge) {
  const int64_t page = sysconf(_SC_PAGESIZE), open_bytes = round_up(bytes, page);
  stride_ = open_bytes + page;
  mapped_bytes_ = count * stride_ + page;
  mapping_ = mmap(nullptr, mapped_bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  first_ = static_cast<std::byte*>(mapping_) + page;
  for (int64_t i = 0; i < count; ++i) {
    if (mprotect(first_ + i * stride_, open_bytes, PROT_READ | PROT_WRITE) == 0) continue;
    munmap(mapping_, mapped_bytes_);
    throw std::bad_alloc();
  }
  if (edge == Edge::End) first_ += open_bytes - bytes;
}

GuardedBlocks::~GuardedBlocks() { munmap(mapping_, mapped_bytes_); }

}  // namespace glow
