// Products with pruned weights. A block of a tile's rows is transposed, so that vectors run across
// the rows, and stays in the first-level cache while the weights stream past. The sums are
// transposed back for the epilogue.
#include "backends/cpu/steps/sparse_step.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "backends/cpu/steps/geometry.h"

namespace glow::cpu {
namespace {

constexpr int64_t kBand = SparseShape::kBand;
constexpr int64_t kMostRows = kSparseVectors * 16;
// The sums that wait for the next block take this share of the second-level cache.
constexpr int64_t kStretchesPerCache = 4;

// Cycles on Zen 3: for a weight, and for each vector that it multiplies; for a block of a column;
// and for transposing a vector.
constexpr double kWeightCycles = 0.7, kProductCycles = 0.48, kColumnCycles = 8;
constexpr double kTransposeCycles = 4;

class SparseStep final : public Step {
 public:
  SparseStep(const Kernel& kernel, const StepContext& context,
             std::shared_ptr<const SparseMatrix> weights)
      : shape_(geometry_of(kernel, context.jit)),
        weights_(std::move(weights)),
        cut_(weights_->shape),
        lanes_(context.jit.target.lanes(DType::F32)),
        element_bytes_(size_of(kernel.operands[0].type.dtype)),
        vectors_(ceil_div(shape_.rows, lanes_)),
        tiles_(ceil_div(vectors_, kSparseVectors)),
        padding_(kernel.anchor.value().is<op::Conv>() ? element_bytes_ * cut_.depth : 0),
        turn_rows_(transpose_function(context.jit, {kernel.operands[0].type.dtype, true})),
        turn_sums_(transpose_function(context.jit, {DType::F32, false})),
        epilogue_(context, kernel.body, DType::F32, shape_.columns) {
    const Target& target = context.jit.target;
    for (int64_t tile : {int64_t{0}, tiles_ - 1}) {
      const auto height = static_cast<int>(part_of(vectors_, tiles_, tile).size());
      products_[height - 1] = sparse_function(context.jit, height);
    }
    const int64_t band_bytes = kBand * line_bytes(part_of(vectors_, tiles_, 0).size());
    stretch_ =
        std::clamp<int64_t>(target.l2_bytes / kStretchesPerCache / band_bytes, 1, cut_.bands);
    turned_start_ = round_up((cut_.block(0).size() + 1) * band_bytes / kBand, 64);
    sums_start_ = turned_start_ + band_bytes;
    scratch_bytes = sums_start_ + stretch_ * band_bytes;
    cycles = shape_.batches *
             (sparse_cycles(target, cut_, weights_->nonzeros, shape_.rows) +
              product_cycles(target, DType::F32, shape_.rows, shape_.columns, cost(kernel.body)));
  }

  void run(const Worker& worker) const override {
    const auto [tiles, bands] =
        grid_share(worker, shape_.batches * tiles_, cut_.bands, 1, kRowPrice, shape_.depth);
    const int64_t stretches = ceil_div(bands.size(), stretch_);
    for (int64_t i = 0; i < stretches; ++i) {
      const Range part = part_of(bands.size(), stretches, i);
      for (int64_t tile = tiles.begin; tile < tiles.end; ++tile)
        run_tile(tile_at(worker, tile), {bands.begin + part.begin, bands.begin + part.end});
    }
  }

 private:
  struct Tile {
    const Worker& worker;
    int64_t batch = 0, vectors = 0;
    Range rows;
    // A line holds one element of each row: of the block, or of the sums.
    int64_t line_bytes = 0;
  };

  int64_t line_bytes(int64_t vectors) const {
    return 4 * lanes_ * static_cast<int64_t>(std::bit_ceil<uint64_t>(vectors));
  }

  Tile tile_at(const Worker& worker, int64_t tile) const {
    const Range vectors = part_of(vectors_, tiles_, tile % tiles_);
    return {worker,
            tile / tiles_,
            vectors.size(),
            {vectors.begin * lanes_, std::min(shape_.rows, vectors.end * lanes_)},
            line_bytes(vectors.size())};
  }

  void run_tile(const Tile& tile, Range bands) const {
    std::byte* block = tile.worker.scratch;
    const int64_t height = tile.vectors * lanes_;
    std::array<const std::byte*, kMostRows> table;
    shape_.windows.locate(tile.worker.slots[0] + shape_.a[tile.batch], padding_.data(), tile.rows,
                          table.data());
    std::fill(table.begin() + tile.rows.size(), table.begin() + height,
              table[tile.rows.size() - 1]);
    std::memset(block, 0, tile.line_bytes);

    for (int64_t number = 0; number < cut_.blocks; ++number) {
      const Range depth = cut_.block(number);
      std::array<uint32_t, kMostRows> wild;
      turn_rows_({table.data(), height, depth.begin * element_bytes_, depth.size(),
                  block + tile.line_bytes, tile.line_bytes, wild.data()});
      const auto is_set = [](uint32_t mark) { return mark != 0; };
      const bool any_wild = std::any_of(wild.begin(), wild.begin() + tile.rows.size(), is_set);
      for (int64_t band = bands.begin; band < bands.end; ++band) {
        const int64_t place = cut_.blocks > 1 ? band - bands.begin : 0;
        const SparseArguments part{weights_->part(number, band),
                                   ceil_div(cut_.band(band).size(), 2), block,
                                   block + sums_start_ + place * kBand * tile.line_bytes, number};
        products_[tile.vectors - 1](part);
        for (int64_t row = 0; any_wild && row < tile.rows.size(); ++row) {
          if (wild[row] != 0) add_skipped_nans(tile, part, depth.size(), row);
        }
        if (number + 1 == cut_.blocks) finish(tile, part.sums, cut_.band(band));
      }
    }
  }

  // An infinity or a NaN times a pruned weight is NaN. So is then the sum of each column that has
  // not met all of them.
  void add_skipped_nans(const Tile& tile, const SparseArguments& part, int64_t depth,
                        int64_t row) const {
    const int64_t scale = tile.line_bytes / (4 * lanes_);
    const auto is_wild = [&](int64_t offset) {
      return !std::isfinite(reinterpret_cast<const float*>(part.block + offset * scale)[row]);
    };
    int64_t wild = 0;
    const auto* pair = reinterpret_cast<const SparsePair*>(part.weights);
    for (int64_t i = 0; i < part.pairs; ++i) {
      const std::span entries(reinterpret_cast<const SparseEntry*>(pair + 1), pair->entries);
      for (size_t side : {0, 1}) {
        float& sum = reinterpret_cast<float*>(part.sums + pair->offsets[side] * scale)[row];
        if (std::isnan(sum)) continue;
        if (wild == 0) {
          for (int64_t k = 1; k <= depth; ++k) wild += is_wild(4 * lanes_ * k) ? 1 : 0;
        }
        int64_t met = 0;
        for (const SparseEntry& entry : entries) {
          for (size_t slot : {side, side + 2}) met += is_wild(entry.offsets[slot]) ? 1 : 0;
        }
        if (met < wild) sum = NAN;
      }
      pair = reinterpret_cast<const SparsePair*>(std::to_address(entries.end()));
    }
  }

  void finish(const Tile& tile, const std::byte* sums, Range columns) const {
    std::array<const std::byte*, kBand> table;
    for (int64_t i = 0; i < kBand; ++i) table[i] = sums + i * tile.line_bytes;
    std::byte* turned = tile.worker.scratch + turned_start_;
    turn_sums_({table.data(), round_up(columns.size(), lanes_), 0,
                round_up(tile.rows.size(), least_transposed_depth(DType::F32)), turned, 4 * kBand});
    const int64_t origin = tile.batch * shape_.batch_rows;
    epilogue_(tile.worker.slots, {origin + tile.rows.begin, origin + tile.rows.end}, columns,
              turned, 4 * kBand);
  }

  Geometry shape_;
  std::shared_ptr<const SparseMatrix> weights_;
  SparseShape cut_;
  int64_t lanes_, element_bytes_, vectors_, tiles_;
  std::vector<std::byte> padding_;
  Function<TransposeArguments> turn_rows_, turn_sums_;
  Epilogue epilogue_;
  std::array<Function<SparseArguments>, kSparseVectors> products_;
  int64_t stretch_ = 0;  // The bands that pass over a block.
  // The scratch memory holds the block, a band's sums for the epilogue, and the stretch's sums.
  int64_t turned_start_ = 0, sums_start_ = 0;
};

}  // namespace

int64_t sparse_cycles(const Target& target, const SparseShape& shape, int64_t nonzeros,
                      int64_t rows) {
  const int64_t vectors = ceil_div(rows, target.lanes(DType::F32));
  const auto times = [](int64_t count, double cycles) {
    return static_cast<int64_t>(static_cast<double>(count) * cycles);
  };
  return ceil_div(vectors, kSparseVectors) *
             (times(nonzeros, kWeightCycles) + times(shape.columns * shape.blocks, kColumnCycles)) +
         vectors * (times(nonzeros, kProductCycles) +
                    times(shape.depth + shape.columns, kTransposeCycles));
}

std::unique_ptr<Step> make_sparse_step(const Kernel& kernel, const StepContext& context,
                                       std::shared_ptr<const SparseMatrix> weights) {
  return std::make_unique<SparseStep>(kernel, context, std::move(weights));
}

}  // namespace glow::cpu
