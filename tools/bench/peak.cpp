// Multiply-adds on registers alone, in enough independent chains to hide their latency.
#include <cstdint>

using Vector = float __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
constexpr int kChains = 12;

// Returns the number of floating-point operations done.
extern "C" int64_t multiply_add(int64_t rounds, float factor, float* result) {
  Vector chains[kChains];
  for (int i = 0; i < kChains; ++i) chains[i] = Vector{} + static_cast<float>(i);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll kChains
    for (Vector& chain : chains) chain = chain * factor + factor;
  }
  for (const Vector& chain : chains) *result += chain[0] + chain[1];
  return rounds * kChains * 2 * static_cast<int64_t>(sizeof(Vector) / sizeof(float));
}
