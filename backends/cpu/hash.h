#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "torch_glow/runtime/host.h"

namespace glow::cpu {

// A 64-bit hash of every byte of each span. It does not depend on the number of threads.
std::vector<uint64_t> hash_all(const Host& host, std::span<const std::span<const std::byte>> spans,
                               int threads);

// XXH3, from a file that is compiled for AVX2 on x86.
uint64_t hash_avx2(const void* bytes, size_t size);

}  // namespace glow::cpu
