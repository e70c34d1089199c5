// A convolution's weight gradient. The work is a list of chunks of pixels for each block of
// filters, of which every worker takes an equal run. A block that several have had a part of is
// added up in a second phase.
#include "backends/cpu/steps/weight_gradient_step.h"

#include "backends/cpu/steps/tap_sums.h"
#include "torch_glow/passes/passes.h"

namespace glow::cpu {
namespace {

// Rows of the sums that are transposed together; a multiple of every vector's lanes.
constexpr int64_t kRowsAtOnce = 16;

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
    chunks_ = ceil_div(direct_.pixels, direct_.most_pixels);
    cycles = blocks_ * direct_.pixels * direct_.cycles_per_pixel;
    scratch_bytes = 2 * sums_bytes_ + direct_.scratch_bytes;
    if (!kernel.anchor.value().as<op::WeightGradient>()->conv.tile.empty()) {
      const WinogradSums& fast = winograd_.emplace(kernel, jit, vectors_);
      chunks_ = fast.chunks;
      cycles = blocks_ * fast.cycles;
      scratch_bytes = std::max(scratch_bytes, 2 * sums_bytes_ + fast.scratch_bytes);
    }
    cycles += numel(shape_) / 2;
    phases = 2;
    most_shares = blocks_ * chunks_;
  }

  void run(const Worker& worker) const override {
    if (worker.phase == 1) return join_parts(worker);
    const Range run = worker.share(blocks_ * chunks_);
    for (int64_t next = run.begin; next < run.end;) {
      const int64_t block = next / chunks_, first = next % chunks_;
      const Range chunks{first, std::min(chunks_, first + run.end - next)};
      std::byte* sums = sums_of(worker, worker.rank, block);
      sum(operands_of(worker, block, sums), chunks);
      if (chunks.size() == chunks_) store(worker, block, sums, {0, rows_});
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

  // A worker keeps the sums of its first block, and those of its latest.
  std::byte* sums_of(const Worker& worker, int rank, int64_t block) const {
    const bool is_first = part_of(blocks_ * chunks_, worker.size, rank).begin / chunks_ == block;
    return worker.scratch_of(rank) + (is_first ? 0 : sums_bytes_);
  }

  FilterBlock operands_of(const Worker& worker, int64_t block, std::byte* sums) const {
    const Range filters = filters_of(block);
    const int64_t first = first_summed(filters);
    const int64_t channel = depthwise_ ? first : block / blocks_per_group_ * shape_[2];
    return {worker.slots[0] + 4 * channel, worker.slots[1] + 4 * first, filters.end - first, sums,
            worker.scratch + 2 * sums_bytes_};
  }

  void sum(const FilterBlock& block, Range chunks) const {
    if (winograd_) return (*winograd_)(block, chunks, direct_);
    for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk)
      direct_(block, part_of(direct_.pixels, chunks_, chunk), chunk > chunks.begin);
  }

  // The result has each channel's taps side by side, and the sums have each tap's channels.
  int64_t offset_of(int64_t row) const {
    const int64_t taps = rows_ / shape_[2];
    return (row % taps * shape_[2] + row / taps) * 4 * width_;
  }

  void join_parts(const Worker& worker) const {
    const Range share = worker.share(ceil_div(rows_, kRowsAtOnce));
    const Range rows{share.begin * kRowsAtOnce, std::min(share.end * kRowsAtOnce, rows_)};
    const auto start_of = [&](int rank) {
      return part_of(blocks_ * chunks_, worker.size, rank).begin;
    };
    for (int rank = 1; rank < worker.size;) {
      if (start_of(rank) % chunks_ == 0) {
        ++rank;
        continue;
      }
      const int64_t block = start_of(rank) / chunks_;
      std::byte* total = sums_of(worker, rank - 1, block);
      for (; rank < worker.size && start_of(rank) / chunks_ == block; ++rank)
        add_rows(sums_of(worker, rank, block), total, rows);
      store(worker, block, total, rows);
    }
  }

  void add_rows(const std::byte* part, std::byte* total, Range rows) const {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const auto* from = reinterpret_cast<const float*>(part + offset_of(row));
      auto* into = reinterpret_cast<float*>(total + offset_of(row));
      std::transform(from, from + width_, into, into, std::plus());
    }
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
  int64_t width_, blocks_per_group_, blocks_, rows_, sums_bytes_, chunks_ = 0;
  DirectSums direct_;
  std::optional<WinogradSums> winograd_;
  Function<TransposeArguments> transpose_;
};

}  // namespace

std::unique_ptr<Step> make_weight_gradient_step(const Kernel& kernel, const StepContext& context) {
  return std::make_unique<WeightGradientStep>(kernel, context.jit);
}

}  // namespace glow::cpu
