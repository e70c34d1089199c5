#include "backends/cpu/hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>

#include "torch_glow/runtime/tasks.h"

namespace glow::cpu {
namespace {

constexpr size_t kChunkBytes = 128 << 10;
// Fewer bytes than this are hashed before a second thread has started.
constexpr size_t kLeastSharedBytes = 256 << 10;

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
  struct Chunk {
    std::span<const std::byte> bytes;
    uint64_t hash = 0;
  };
  size_t total = 0;
  for (const auto& bytes : spans) total += bytes.size();
  std::vector<Chunk> chunks;
  chunks.reserve(total / kChunkBytes + spans.size());
  for (const auto& bytes : spans) {
    for (size_t start = 0; start < bytes.size(); start += kChunkBytes)
      chunks.push_back({bytes.subspan(start, std::min(kChunkBytes, bytes.size() - start))});
  }
  run_tasks(host, total < kLeastSharedBytes ? 1 : threads, chunks.size(),
            [&](size_t i) { chunks[i].hash = hash(chunks[i].bytes); });

  std::vector<uint64_t> result(spans.size());
  auto chunk = chunks.begin();
  for (size_t i = 0; i < spans.size(); ++i) {
    for (size_t left = chunk_count(spans[i]); left > 0; --left, ++chunk)
      result[i] = XXH3_64bits_withSeed(&chunk->hash, sizeof(chunk->hash), result[i]);
  }
  return result;
}

}  // namespace glow::cpu
