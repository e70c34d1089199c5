#include "torch_glow/runtime/pages.h"

#include <sys/mman.h>

#include <algorithm>

#include "torch_glow/ir/types.h"

namespace glow {
namespace {

constexpr int64_t kHugePage = 2 << 20;

}  // namespace

int64_t lasting_bytes(int64_t bytes) {
  return std::max(bytes, (bytes + kHugePage / 2) / kHugePage * kHugePage);
}

std::shared_ptr<std::byte> allocate_on_huge_pages(const Host& host, int64_t bytes) {
  if (bytes < kHugePage) return host.allocate(bytes);
  // The slack before the first huge page is never touched, and so takes no memory.
  std::shared_ptr<std::byte> block = host.allocate(bytes + kHugePage);
  std::byte* start = block.get() + (-reinterpret_cast<uintptr_t>(block.get()) % kHugePage);
  madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return {block, start};
}

std::shared_ptr<std::byte> allocate_lasting(const Host& host, int64_t bytes) {
  return allocate_on_huge_pages(host, lasting_bytes(bytes));
}

std::vector<std::shared_ptr<std::byte>> allocate_together(const Host& host,
                                                          std::span<const int64_t> sizes) {
  if (sizes.empty()) return {};
  int64_t total = 0;
  for (const int64_t bytes : sizes) total += round_up(bytes, 64);
  const std::shared_ptr<std::byte> block = allocate_lasting(host, total);
  std::vector<std::shared_ptr<std::byte>> parts;
  std::byte* next = block.get();
  for (const int64_t bytes : sizes) {
    parts.emplace_back(next, [block](std::byte*) {});
    next += round_up(bytes, 64);
  }
  return parts;
}

}  // namespace glow
