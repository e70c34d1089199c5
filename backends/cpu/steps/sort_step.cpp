#include <bit>
#include <functional>
#include <numeric>
#include <span>

#include "backends/cpu/codegen/sort_function.h"
#include "backends/cpu/steps/lines.h"

namespace glow::cpu {
namespace {

// Below this length, comparing all pairs beats the fixed cost of a radix sort's tables.
constexpr int64_t kShortLine = 64;
// When at most one element in this many is wanted, a heap of the best so far rejects most at a
// glance.
constexpr int64_t kFewWanted = 16;
// Keys this close to a line's first share one table of counts.
constexpr uint32_t kNearKeys = 255;

template <typename Key>
struct Entry {
  Key key;
  Key position;
  auto operator<=>(const Entry&) const = default;
};

// An unsigned number that is ordered as the value is, with one zero and NaN above all. Long lines
// are sorted without generated code, in the order that `emit_order_key` gives short ones.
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

template <typename T, typename Key>
class SortStep final : public Step {
 public:
  SortStep(const Kernel& kernel, Jit& jit) : sort_(*kernel.anchor.value().as<op::ArgSort>()) {
    Strides in = kernel.operands[0].strides.value(), out = kernel.result.value().strides.value();
    Shape shape = kernel.operands[0].type.shape;
    cycles = 20 * numel(shape);
    length_ = std::exchange(shape[sort_.axis], 1);
    in_stride_ = in[sort_.axis];
    out_stride_ = out[sort_.axis];
    held_ = sort_.count * kFewWanted <= length_ ? sort_.count : length_;
    // A third tensor counts the lines along the side axis.
    Strides counter(shape.size());
    if (held_ == length_ && length_ <= kShortLine) {
      const DType dtype = kernel.operands[0].type.dtype;
      rank_ = rank_function(jit, size_of(dtype) < 4 ? DType::I32 : dtype, sort_.descending);
      merge_axes(shape, {in, out});
      const auto side = std::ranges::max_element(shape) - shape.begin();
      breadth_ = std::exchange(shape[side], ceil_div(shape[side], kLanes));
      in_step_ = std::exchange(in[side], in[side] * kLanes);
      out_step_ = std::exchange(out[side], out[side] * kLanes);
      counter[side] = kLanes;
    }
    lines_ = Lines(shape, {in, out, counter});
    most_shares = lines_.count();
    scratch_bytes = 2 * held_ * static_cast<int64_t>(sizeof(Entry<Key>));
  }

  void run(const Worker& worker) const override {
    lines_.for_each(worker.share(lines_.count()), [&](const int64_t* offsets) {
      const T* in = reinterpret_cast<const T*>(worker.slots[0]) + offsets[0];
      int64_t* out = reinterpret_cast<int64_t*>(worker.slots[1]) + offsets[1];
      if (rank_) return rank_lines(in, out, std::min(kLanes, breadth_ - offsets[2]));
      if (sort_.count == length_ && count_line(in, out)) return;
      const auto sorted = sort_line(in, reinterpret_cast<Entry<Key>*>(worker.scratch));
      for (int64_t i = 0; i < sort_.count; ++i)
        out[i * out_stride_] = static_cast<int64_t>(sorted[i].position);
    });
  }

 private:
  using Wide = std::conditional_t<sizeof(T) < sizeof(Key), int32_t, T>;
  static constexpr int64_t kLanes = kRankedBytes / sizeof(Key);

  // Whether this many lines are sorted already. A NaN counts as out of order.
  template <typename InOrder>
  bool are_sorted(const T* in, int64_t lanes, InOrder in_order) const {
    const int64_t length = length_, stride = in_stride_;
    for (int64_t lane = 0; lane < lanes; ++lane, in += in_step_) {
#pragma GCC unroll 4
      for (int64_t i = 1; i < length; ++i) {
        if (!in_order(in[(i - 1) * stride], in[i * stride])) return false;
      }
    }
    return true;
  }

  // Sorts this many short lines that follow each other along the side axis.
  void rank_lines(const T* in, int64_t* out, int64_t lanes) const {
    const int64_t length = length_, count = sort_.count, in_stride = in_stride_,
                  out_stride = out_stride_, in_step = in_step_, out_step = out_step_;
    if (sort_.descending ? are_sorted(in, lanes, std::greater_equal<>())
                         : are_sorted(in, lanes, std::less_equal<>())) {
      for (int64_t lane = 0; lane < lanes; ++lane, out += out_step) {
#pragma GCC unroll 4
        for (int64_t i = 0; i < count; ++i) out[i * out_stride] = i;
      }
      return;
    }
    alignas(kRankedBytes) std::array<std::array<Wide, kLanes>, kShortLine> elements;
    alignas(kRankedBytes) std::array<std::array<Key, kLanes>, kShortLine> ranks;
    for (int64_t i = 0; i < length; ++i) {
      if (lanes < kLanes) elements[i] = {};
#pragma GCC unroll 4
      for (int64_t lane = 0; lane < lanes; ++lane)
        elements[i][lane] = in[lane * in_step + i * in_stride];
    }
    rank_({elements.data(), ranks.data(), length});
    for (int64_t lane = 0; lane < lanes; ++lane, out += out_step) {
      if (count == length) {
#pragma GCC unroll 4
        for (int64_t i = 0; i < length; ++i) out[ranks[i][lane] * out_stride] = i;
        continue;
      }
      std::array<uint8_t, kShortLine> order;
#pragma GCC unroll 4
      for (int64_t i = 0; i < length; ++i) order[ranks[i][lane]] = static_cast<uint8_t>(i);
      for (int64_t i = 0; i < count; ++i) out[i * out_stride] = order[i];
    }
  }

  auto keys_of(const T* line) const {
    return [line, flip = sort_.descending ? ~Key{0} : 0, stride = in_stride_](int64_t i) {
      return static_cast<Key>(ordered<Key>(line[i * stride]) ^ flip);
    };
  }

  // Sorts by counting, if all keys are near the first, as bytes are and labels tend to be.
  bool count_line(const T* line, int64_t* out) const {
    const auto key = keys_of(line);
    const int64_t length = length_, out_stride = out_stride_;
    const Key lowest = std::clamp<Key>(key(0), kNearKeys, ~Key{0} - kNearKeys) - kNearKeys;
    if (key(length - 1) - lowest > 2 * kNearKeys) return false;
    std::array<uint32_t, 2 * kNearKeys + 1> counts{};
    for (int64_t i = 0; i < length; ++i) {
      const Key bucket = key(i) - lowest;
      if (bucket >= counts.size()) return false;
      ++counts[bucket];
    }
    std::exclusive_scan(counts.begin(), counts.end(), counts.begin(), 0U);
    for (int64_t i = 0; i < length; ++i) out[counts[key(i) - lowest]++ * out_stride] = i;
    return true;
  }

  std::span<Entry<Key>> sort_line(const T* line, Entry<Key>* scratch) const {
    const auto entry = [key = keys_of(line)](int64_t i) {
      return Entry<Key>{key(i), static_cast<Key>(i)};
    };
    const int64_t length = length_, held = held_;
    const std::span<Entry<Key>> entries(scratch, held);
    for (int64_t i = 0; i < held; ++i) entries[i] = entry(i);
    if (held == length) return radix_sort<Key>(entries, {scratch + length, scratch + 2 * length});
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
  // For short lines: the side axis's extent and strides.
  int64_t breadth_ = 0, in_step_ = 0, out_step_ = 0;
  Function<RankArguments> rank_;
};

}  // namespace

std::unique_ptr<Step> make_sort_step(const Kernel& kernel, const StepContext& context) {
  const int64_t length =
      kernel.operands[0].type.shape[kernel.anchor.value().as<op::ArgSort>()->axis];
  decline_unless(length <= std::numeric_limits<int32_t>::max(),
                 "sorting is limited to 2^31 - 1 elements in a line");
  return with_element_type(
      kernel.operands[0].type.dtype, [&]<typename T>(T) -> std::unique_ptr<Step> {
        return std::make_unique<
            SortStep<T, std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>>>(kernel,
                                                                                 context.jit);
      });
}

}  // namespace glow::cpu
