#include <bit>
#include <numeric>
#include <span>

#include "backends/cpu/steps/lines.h"

namespace glow::cpu {
namespace {

// Below this length, comparing all pairs beats the fixed cost of a radix sort's tables.
constexpr int64_t kShortLine = 64;
// When at most one element in this many is wanted, a heap of the best so far rejects most at a
// glance.
constexpr int64_t kFewWanted = 16;
// So few of a short line are found one by one.
constexpr int64_t kMostSelected = 3;

template <typename Key>
struct Entry {
  Key key;
  Key position;
  auto operator<=>(const Entry&) const = default;
};

// An unsigned number that is ordered as the value is, with one zero and NaN above all.
template <typename Key, typename T>
Key ordered(T value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<Key>(value) - static_cast<Key>(std::numeric_limits<T>::min());
  } else {
    using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
    constexpr Bits kSign = Bits{1} << (8 * sizeof(T) - 1);
    const auto bits = std::bit_cast<Bits>(value + T{0});
    return value != value ? ~Bits{0} : bits ^ ((bits & kSign) != 0 ? ~Bits{0} : kSign);
  }
}

// Stable, by bytes from the lowest; returns whichever of the two buffers holds the result.
template <typename Key>
std::span<Entry<Key>> radix_sort(std::span<Entry<Key>> entries, std::span<Entry<Key>> spare) {
  std::array<std::array<Key, 256>, sizeof(Key)> counts{};
  const auto digit = [](const Entry<Key>& entry, size_t i) { return (entry.key >> (8 * i)) & 255; };
  for (const Entry<Key>& entry : entries) {
#pragma GCC unroll 8
    for (size_t i = 0; i < sizeof(Key); ++i) ++counts[i][digit(entry, i)];
  }
  for (size_t i = 0; i < sizeof(Key); ++i) {
    if (counts[i][digit(entries[0], i)] == entries.size()) continue;
    std::exclusive_scan(counts[i].begin(), counts[i].end(), counts[i].begin(), Key{0});
    for (const Entry<Key>& entry : entries) spare[counts[i][digit(entry, i)]++] = entry;
    std::swap(entries, spare);
  }
  return entries;
}

// Stable, and without branches: an entry's place is the number of entries that come before it.
template <typename Key>
std::span<Entry<Key>> counting_sort(std::span<const Entry<Key>> entries,
                                    std::span<Entry<Key>> sorted) {
  using Signed = std::make_signed_t<Key>;
  const auto signed_key = [](Key key) {
    return static_cast<Signed>(key + std::numeric_limits<Signed>::min());
  };
  std::array<uint8_t, kShortLine> ties{};
  constexpr size_t kAtOnce = 16;
  for (size_t first = 0; first < entries.size(); first += kAtOnce) {
    const size_t count = std::min(kAtOnce, entries.size() - first);
    std::array<Signed, kAtOnce> keys{}, smaller{};
    for (size_t i = 0; i < count; ++i) keys[i] = signed_key(entries[first + i].key);
    for (const Entry<Key>& other : entries) {
      const Signed key = signed_key(other.key);
#pragma omp simd
      for (size_t i = 0; i < kAtOnce; ++i) smaller[i] += key < keys[i];
    }
    for (size_t i = 0; i < count; ++i) sorted[smaller[i] + ties[smaller[i]]++] = entries[first + i];
  }
  return sorted;
}

// The first entries of a stable sort of a short line, one pass for each, and without branches.
template <typename Key>
std::span<Entry<Key>> select_least(std::span<Entry<Key>> entries, std::span<Entry<Key>> least) {
  for (Entry<Key>& next : least) {
    size_t best = 0;
    Key lowest = entries[0].key;
    for (size_t i = 1; i < entries.size(); ++i) {
      best = entries[i].key < lowest ? i : best;
      lowest = std::min(lowest, entries[i].key);
    }
    next = entries[best];
    for (size_t i = 0; i + 1 < entries.size(); ++i) entries[i] = entries[i + (i >= best)];
    entries = entries.first(entries.size() - 1);
  }
  return least;
}

template <typename T, typename Key>
class SortStep final : public Step {
 public:
  explicit SortStep(const Kernel& kernel) : sort_(*kernel.anchor.value().as<op::ArgSort>()) {
    const Strides &in = kernel.operands[0].strides.value(),
                  &out = kernel.result.value().strides.value();
    const Shape& shape = kernel.operands[0].type.shape;
    length_ = shape[sort_.axis];
    in_stride_ = in[sort_.axis];
    out_stride_ = out[sort_.axis];
    lines_ = Lines(without_axis(shape, sort_.axis), {in, out});
    held_ = sort_.count * kFewWanted <= length_ ? sort_.count : length_;
    most_shares = lines_.count();
    scratch_bytes = 2 * held_ * static_cast<int64_t>(sizeof(Entry<Key>));
    cycles = 20 * numel(shape);
  }

  void run(const Worker& worker) const override {
    lines_.for_each(worker.share(lines_.count()), [&](const int64_t* offsets) {
      const auto sorted = sort_line(reinterpret_cast<const T*>(worker.slots[0]) + offsets[0],
                                    reinterpret_cast<Entry<Key>*>(worker.scratch));
      int64_t* out = reinterpret_cast<int64_t*>(worker.slots[1]) + offsets[1];
      for (int64_t i = 0; i < sort_.count; ++i)
        out[i * out_stride_] = static_cast<int64_t>(sorted[i].position);
    });
  }

 private:
  std::span<Entry<Key>> sort_line(const T* line, Entry<Key>* scratch) const {
    const Key flip = sort_.descending ? ~Key{0} : 0;
    const auto entry = [line, flip, stride = in_stride_](int64_t i) {
      return Entry<Key>{static_cast<Key>(ordered<Key>(line[i * stride]) ^ flip),
                        static_cast<Key>(i)};
    };
    const int64_t length = length_, held = held_;
    const std::span<Entry<Key>> entries(scratch, held);
    for (int64_t i = 0; i < held; ++i) entries[i] = entry(i);
    if (held == length) {
      const std::span<Entry<Key>> spare(scratch + length, length);
      if (length <= kShortLine && sort_.count <= kMostSelected)
        return select_least(entries, spare.first(sort_.count));
      return length <= kShortLine ? counting_sort<Key>(entries, spare) : radix_sort(entries, spare);
    }
    std::ranges::make_heap(entries, std::less<>());
    const int64_t stride = in_stride_;
    for (int64_t i = held; i < length; ++i) {
      const T worst = line[entries[0].position * stride];
      if (sort_.descending) {
        while (i + 1 < length && line[i * stride] <= worst) ++i;
      } else {
        while (i + 1 < length && line[i * stride] >= worst) ++i;
      }
      const Entry<Key> next = entry(i);
      if (next.key >= entries[0].key) continue;
      std::ranges::pop_heap(entries, std::less<>());
      entries.back() = next;
      std::ranges::push_heap(entries, std::less<>());
    }
    std::ranges::sort_heap(entries, std::less<>());
    return entries;
  }

  op::ArgSort sort_;
  Lines lines_;
  int64_t length_ = 0, held_ = 0, in_stride_ = 0, out_stride_ = 0;
};

}  // namespace

std::unique_ptr<Step> make_sort_step(const Kernel& kernel) {
  const int64_t length =
      kernel.operands[0].type.shape[kernel.anchor.value().as<op::ArgSort>()->axis];
  decline_unless(length <= std::numeric_limits<int32_t>::max(),
                 "sorting is limited to 2^31 - 1 elements in a line");
  return with_element_type(
      kernel.operands[0].type.dtype, [&]<typename T>(T) -> std::unique_ptr<Step> {
        return std::make_unique<
            SortStep<T, std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>>>(kernel);
      });
}

}  // namespace glow::cpu
