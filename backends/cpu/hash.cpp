#include "backends/cpu/hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <atomic>

namespace glow::cpu {
namespace {

constexpr size_t kChunkBytes = 256 << 10;

uint64_t hash(std::span<const std::byte> bytes) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return hash_avx2(bytes.data(), bytes.size());
#endif
  return XXH3_64bits(bytes.data(), bytes.size());
}

size_t chunk_count(std::span<const std::byte> bytes) {
  return (bytes.size() + kChunkBytes - 1) / kChunkBytes;
}

}  // namespace

std::vector<uint64_t> hash_all(const Host& host, std::span<const std::span<const std::byte>> spans,
                               int threads) {
  struct Work {
    std::vector<std::span<const std::byte>> chunks;
    std::vector<uint64_t> hashes;
    std::atomic<size_t> next = 0;
  } work;
  size_t total = 0;
  for (const auto& bytes : spans) {
    total += bytes.size();
    for (size_t start = 0; start < bytes.size(); start += kChunkBytes) {
      work.chunks.push_back(bytes.subspan(start, std::min(kChunkBytes, bytes.size() - start)));
    }
  }
  work.hashes.resize(work.chunks.size());
  const auto hash_some = [](void* context, int, int) {
    auto& shared = *static_cast<Work*>(context);
    for (size_t i = shared.next++; i < shared.chunks.size(); i = shared.next++)
      shared.hashes[i] = hash(shared.chunks[i]);
  };
  if (threads > 1 && total > 2 * kChunkBytes) {
    host.run_team(threads, hash_some, &work);
  } else {
    hash_some(&work, 0, 1);
  }

  std::vector<uint64_t> result;
  std::span<const uint64_t> rest = work.hashes;
  for (const auto& bytes : spans) {
    result.push_back(hash(std::as_bytes(rest.first(chunk_count(bytes)))));
    rest = rest.subspan(chunk_count(bytes));
  }
  return result;
}

}  // namespace glow::cpu
