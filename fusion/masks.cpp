#include "fusion/masks.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <span>

#ifdef __x86_64__
#define GLOW_FOR_EACH_VECTOR_WIDTH [[gnu::target_clones("arch=x86-64-v4", "avx2", "default")]]
#else
#define GLOW_FOR_EACH_VECTOR_WIDTH
#endif

namespace glow::fusion {
namespace {

constexpr int kWords = at::MERSENNE_STATE_N, kLag = kWords - at::MERSENNE_STATE_M;
// A draw is the low 53 bits of two words, the first of which is the high one.
constexpr int kDrawBits = 53;
// The words of this many draws stay in the first-level cache.
constexpr int64_t kDrawsAtOnce = 2048;

// Continues the sequence of states, of which `words` follows the last kWords.
GLOW_FOR_EACH_VECTOR_WIDTH void extend(uint32_t* words, int64_t count) {
#pragma omp simd safelen(64)
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t mixed = (words[i - kWords] & at::UMASK) | (words[i - kWords + 1] & at::LMASK);
    words[i] = words[i - kLag] ^ (mixed >> 1) ^ (-(mixed & 1) & at::MATRIX_A);
  }
}

inline uint32_t tempered(uint32_t y) {
  y ^= y >> 11;
  y ^= (y << 7) & 0x9d2c5680;
  y ^= (y << 15) & 0xefc60000;
  return y ^ (y >> 18);
}

GLOW_FOR_EACH_VECTOR_WIDTH void compare(const uint32_t* words, uint64_t limit, uint8_t* flags,
                                        int64_t count) {
  const auto high_limit = static_cast<uint32_t>(limit >> 32);
  const auto low_limit = static_cast<uint32_t>(limit);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t high = tempered(words[2 * i]) & ((1U << (kDrawBits - 32)) - 1);
    flags[i] = high < high_limit + (tempered(words[2 * i + 1]) < low_limit);
  }
}

void draw(const at::Generator& generator, const at::Tensor& mask, double share) {
  auto* source = at::check_generator<at::CPUGeneratorImpl>(generator);
  const std::scoped_lock lock(source->mutex_);
  at::mt19937 engine = source->engine();
  at::mt19937_data_pod data = engine.data();
  const auto limit = static_cast<uint64_t>(std::ceil(std::ldexp(share, kDrawBits)));

  // The state is at the front, and `used` of its words have been drawn.
  std::array<uint32_t, 2 * (kWords + kDrawsAtOnce)> words;
  std::ranges::copy(data.state_, words.begin());
  int64_t used = kWords + 1 - data.left_;
  auto* flags = static_cast<uint8_t*>(mask.mutable_data_ptr());
  for (int64_t done = 0; done < mask.numel(); done += kDrawsAtOnce) {
    const int64_t count = std::min(kDrawsAtOnce, mask.numel() - done), end = used + 2 * count;
    const int64_t added = (end - 1) / kWords * kWords;
    extend(words.data() + kWords, added);
    compare(words.data() + used, limit, flags + done, count);
    if (added > 0) std::copy_n(words.begin() + added, kWords, words.begin());
    used = end - added;
  }
  std::copy_n(words.begin(), kWords, data.state_.begin());
  data.next_ = used;
  data.left_ = static_cast<int>(kWords + 1 - used);
  engine.set_data(data);
  source->set_engine(engine);
}

// Some builds of PyTorch draw with MKL's generator instead.
bool draws_like_pytorch() {
  enum Answer : uint8_t { kUnknown, kYes, kNo };
  static std::atomic<Answer> answer = kUnknown;
  if (answer == kUnknown) {
    const at::Generator ours = at::detail::createCPUGenerator(1);
    const at::Generator theirs = at::detail::createCPUGenerator(1);
    const at::Tensor mask = at::empty({3 * kDrawsAtOnce + 1}, at::kBool);
    draw(ours, mask, 0.7);
    const bool agrees = mask.equal(mask.clone().bernoulli_(0.7, theirs)) &&
                        ours.get_state().equal(theirs.get_state());
    answer = agrees ? kYes : kNo;
  }
  return answer == kYes;
}

// The generator's state can be set to one that drawing never leads to.
bool is_usual(const at::Generator& generator) {
  auto* source = at::check_generator<at::CPUGeneratorImpl>(generator);
  const std::scoped_lock lock(source->mutex_);
  const at::mt19937_data_pod data = source->engine().data();
  return data.left_ == 1 || data.left_ + static_cast<int>(data.next_) == kWords + 1;
}

}  // namespace

void draw_mask(const at::Tensor& mask, double share) {
  const at::Generator& generator = at::detail::getDefaultCPUGenerator();
  if (mask.is_cpu() && mask.scalar_type() == at::kBool && !at::isTensorSubclassLike(mask) &&
      mask.is_non_overlapping_and_dense() && mask.numel() > 0 && share >= 0 && share <= 1 &&
      is_usual(generator) && draws_like_pytorch()) {
    draw(generator, mask, share);
  } else {
    mask.bernoulli_(share);
  }
}

}  // namespace glow::fusion
