// A convolution's weight gradient. The work is a list of chunks of pixels for each band of blocks
// of filters, of which every worker takes an equal run. A band that several have had a part of is
// added up in a second phase.
#include "backends/cpu/steps/weight_gradient_step.h"

#include "backends/cpu/steps/tap_sums.h"
#include "torch_glow/passes/passes.h"

namespace glow::cpu {
namespace {

// Rows of the sums that are transposed together; a multiple of every vector's lanes.
constexpr int64_t kRowsAtOnce = 16;
// A band takes each chunk from memory once for all its blocks, whose sums stay in the cache.
constexpr int64_t kBandsPerCache = 3, kMostBlocks = 32;

// The width of a block that covers the filters in the least time. Narrow tiles wait for their
// loads.
int choose_vectors(int64_t filters, bool depthwise, const Target& target) {
  const int64_t lanes = target.lanes(DType::F32);
  const int64_t most =
      std::min<int64_t>(target.vector_registers / 8, depthwise ? filters / lanes : 4);
  const auto price = [&](int64_t vectors) {
    return ceil_div(filters, vectors * lanes) * (2 * vectors + 1);
  };
  int64_t best = 1;
  for (int64_t vectors = 2; vectors <= most; ++vectors) {
    if (price(vectors) < price(best)) best = vectors;
  }
  return static_cast<int>(best);
}

class WeightGradientStep final : public Step {
 public:
  WeightGradientStep(const Kernel& kernel, Jit& jit)
      : shape_(kernel.anchor.value().type.shape),
        depthwise_(is_depthwise(shape_) && shape_[0] >= jit.target.lanes(DType::F32)),
        filters_(depthwise_ ? shape_[0] : shape_[1]),
        vectors_(choose_vectors(filters_, depthwise_, jit.target)),
        width_(int64_t{vectors_} * jit.target.lanes(DType::F32)),
        blocks_per_group_(ceil_div(filters_, width_)),
        blocks_(blocks_per_group_ * (depthwise_ ? 1 : shape_[0])),
        rows_(numel(shape_) / (shape_[0] * shape_[1])),
        sums_bytes_(round_up(4 * rows_ * width_, 64)),
        direct_(kernel, jit, vectors_, depthwise_),
        transpose_(transpose_function(jit, {})) {
    int64_t own_bytes = direct_.scratch_bytes;
    if (kernel.anchor.value().as<op::WeightGradient>()->conv.tile.empty()) {
      const int64_t most =
          std::clamp<int64_t>(jit.target.l2_bytes / kBandsPerCache / sums_bytes_, 1, kMostBlocks);
      bands_ = ceil_div(blocks_, most);
      chunks_ = ceil_div(direct_.pixels, direct_.most_pixels);
      cycles = blocks_ * direct_.pixels * direct_.cycles_per_pixel;
    } else {
      const WinogradSums& fast = winograd_.emplace(kernel, jit, vectors_);
      bands_ = blocks_;
      chunks_ = fast.chunks;
      cycles = blocks_ * fast.cycles;
      own_bytes = std::max(own_bytes, fast.scratch_bytes);
    }
    band_bytes_ = ceil_div(blocks_, bands_) * sums_bytes_;
    scratch_bytes = 2 * band_bytes_ + own_bytes;
    cycles += numel(shape_) / 2;
    phases = 2;
    most_shares = bands_ * chunks_;
  }

  void run(const Worker& worker) const override {
    if (worker.phase == 1) return join_parts(worker);
    const Range run = worker.share(bands_ * chunks_);
    for (int64_t next = run.begin; next < run.end;) {
      const int64_t band = next / chunks_, first = next % chunks_;
      const Range chunks{first, std::min(chunks_, first + run.end - next)};
      sum(worker, band, chunks);
      if (chunks.size() == chunks_) store_band(worker, band, worker.rank, {0, rows_});
      next += chunks.size();
    }
  }

 private:
  // Among those of all groups.
  Range filters_of(int64_t block) const {
    const int64_t origin = block / blocks_per_group_ * filters_,
                  first = block % blocks_per_group_ * width_;
    return {origin + first, origin + std::min(first + width_, filters_)};
  }

  // A depthwise block reads whole vectors of the input in place, so the last one starts early.
  int64_t first_summed(Range filters) const {
    return depthwise_ ? filters.end - width_ : filters.begin;
  }

  int64_t start_of(const Worker& worker, int rank) const {
    return part_of(bands_ * chunks_, worker.size, rank).begin;
  }

  // A worker keeps the sums of its first band, and those of its latest.
  std::byte* sums_of(const Worker& worker, int rank, int64_t band) const {
    return worker.scratch_of(rank) + (start_of(worker, rank) / chunks_ == band ? 0 : band_bytes_);
  }

  void sum(const Worker& worker, int64_t band, Range chunks) const {
    const Range numbers = part_of(blocks_, bands_, band);
    std::array<FilterBlock, kMostBlocks> blocks;
    for (int64_t i = 0; i < numbers.size(); ++i) {
      const Range filters = filters_of(numbers.begin + i);
      const int64_t first = first_summed(filters);
      const int64_t channel = depthwise_ ? first : first / filters_ * shape_[2];
      blocks[i] = {worker.slots[0] + 4 * channel, worker.slots[1] + 4 * first, filters.end - first,
                   sums_of(worker, worker.rank, band) + i * sums_bytes_,
                   worker.scratch + 2 * band_bytes_};
    }
    if (winograd_) return (*winograd_)(blocks[0], chunks, direct_);
    for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
      direct_(std::span(blocks).first(numbers.size()), part_of(direct_.pixels, chunks_, chunk),
              chunk > chunks.begin);
    }
  }

  // The result has each channel's taps side by side, and the sums have each tap's channels.
  int64_t offset_of(int64_t row) const {
    const int64_t taps = rows_ / shape_[2];
    return (row % taps * shape_[2] + row / taps) * 4 * width_;
  }

  void join_parts(const Worker& worker) const {
    const Range share = worker.share(ceil_div(rows_, kRowsAtOnce));
    const Range rows{share.begin * kRowsAtOnce, std::min(share.end * kRowsAtOnce, rows_)};
    for (int rank = 1; rank < worker.size;) {
      if (start_of(worker, rank) % chunks_ == 0) {
        ++rank;
        continue;
      }
      const int64_t band = start_of(worker, rank) / chunks_;
      const int owner = rank - 1;
      for (; rank < worker.size && start_of(worker, rank) / chunks_ == band; ++rank) {
        for (int64_t i = 0; i < part_of(blocks_, bands_, band).size(); ++i) {
          add_rows(sums_of(worker, rank, band) + i * sums_bytes_,
                   sums_of(worker, owner, band) + i * sums_bytes_, rows);
        }
      }
      store_band(worker, band, owner, rows);
    }
  }

  void add_rows(const std::byte* part, std::byte* total, Range rows) const {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const auto* from = reinterpret_cast<const float*>(part + offset_of(row));
      auto* into = reinterpret_cast<float*>(total + offset_of(row));
      std::transform(from, from + width_, into, into, std::plus());
    }
  }

  void store_band(const Worker& worker, int64_t band, int owner, Range rows) const {
    const Range blocks = part_of(blocks_, bands_, band);
    for (int64_t i = 0; i < blocks.size(); ++i)
      store(worker, blocks.begin + i, sums_of(worker, owner, band) + i * sums_bytes_, rows);
  }

  void store(const Worker& worker, int64_t block, const std::byte* sums, Range rows) const {
    const Range filters = filters_of(block);
    sums += 4 * (filters.begin - first_summed(filters));
    auto* result = reinterpret_cast<float*>(worker.slots[2]) + filters.begin * rows_;
    int64_t row = rows.begin;
    if (filters.size() >= least_transposed_depth(DType::F32)) {
      for (; row + kRowsAtOnce <= rows.end; row += kRowsAtOnce) {
        std::array<const std::byte*, kRowsAtOnce> table{};
        for (int64_t i = 0; i < kRowsAtOnce; ++i) table[i] = sums + offset_of(row + i);
        transpose_({table.data(), kRowsAtOnce, 0, filters.size(),
                    reinterpret_cast<std::byte*>(result + row), 4 * rows_});
      }
    }
    for (; row < rows.end; ++row) {
      const auto* from = reinterpret_cast<const float*>(sums + offset_of(row));
      for (int64_t i = 0; i < filters.size(); ++i) result[i * rows_ + row] = from[i];
    }
  }

  Shape shape_;
  bool depthwise_;
  int64_t filters_;  // Of one group, or all those of a depthwise convolution.
  int vectors_;
  int64_t width_, blocks_per_group_, blocks_, rows_, sums_bytes_;
  int64_t bands_ = 0, band_bytes_ = 0, chunks_ = 0;
  DirectSums direct_;
  std::optional<WinogradSums> winograd_;
  Function<TransposeArguments> transpose_;
};

}  // namespace

std::unique_ptr<Step> make_weight_gradient_step(const Kernel& kernel, const StepContext& context) {
  return std::make_unique<WeightGradientStep>(kernel, context.jit);
}

}  // namespace glow::cpu
