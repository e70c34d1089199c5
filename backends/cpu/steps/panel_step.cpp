// Matmul and convolution of floats, one panel at a time. A block of the panel stays in the
// first-level cache while a chunk of rows passes over it. That suits weights which are read in
// place, since each block is packed just before it is used, and paired products, whose tiles are
// short.
#include "backends/cpu/steps/geometry.h"
#include "backends/cpu/steps/paired_products.h"

namespace glow::cpu {
namespace {

// Of a panel's block, which shares the first-level cache with a tile's rows. Paired products are 3%
// slower with 384 on Zen 3, and 4% with 128 on Zen 5.
constexpr int64_t kBlockDepth = 256;
// Rows that pass over a block, for each lane of a vector. Twice as many gain nothing.
constexpr int64_t kChunkRows = 18;
static_assert(16 * kChunkRows <= PairedProducts::kMostRows);
constexpr int64_t kMostScaledBytes = 3 << 20;
// Of deeper rows so few fit there that packing a block for them costs more than pairing saves.
constexpr int64_t kMostPackedDepth = 4096;
// Panels whose sums go to the epilogue together.
constexpr int64_t kEpiloguePanels = 4;
// Below these, measuring the columns, finishing the tiles or scaling the rows eats up the 20% that
// paired products save.
constexpr int64_t kLeastPairedRows = 40, kLeastPairedDepth = 192, kLeastPairedColumns = 128;
// With so few rows the weights' way from memory counts most, and small blocks start sooner: 10% on
// MiniLM. With still fewer, tiles need several panels to cover their latency.
constexpr Range kFewRows{5, 48};
constexpr int64_t kLeastDepth = 128;

class PanelStep final : public Step {
 public:
  PanelStep(const Kernel& kernel, const StepContext& context, Geometry geometry)
      : shape_(std::move(geometry)),
        weights_(tile_weights(kernel, context.jit.target)),
        element_bytes_(size_of(shape_.sums)),
        panel_(context.jit.target.panel(shape_.sums)),
        panels_(ceil_div(shape_.columns, panel_)),
        row_bytes_(context.jit.target.panel_bytes()),
        packed_row_bytes_(panel_ * size_of(weights_)),
        blocks_(depth_blocks(shape_.windows.taps(), shape_.depth, kBlockDepth)),
        padding_(kernel.anchor.value().is<op::Conv>() ? element_bytes_ * shape_.depth : 0),
        tiles_{shape_.rows},
        products_(context.jit, weights_, tiles_, shape_.columns, shape_.form),
        epilogue_(context, kernel.body, shape_.sums, shape_.columns) {
    Jit& jit = context.jit;
    if (pays_to_pair(kernel, shape_, jit.target)) paired_.emplace(jit, weights_, shape_.rows);
    const int64_t taps = shape_.windows.taps();
    const int64_t row_bytes = 8 * taps + (paired_ ? 4 * shape_.whole_depth() : 0);
    chunk_tiles_ = std::clamp<int64_t>(
        std::min(kChunkRows * panel_ / 2, kMostScaledBytes / row_bytes) / kTileRows, 1,
        tiles_.count());
    const int64_t rows = chunk_tiles_ * kTileRows;
    sums_stride_ = kEpiloguePanels * row_bytes_;
    table_start_ = kBlockDepth * row_bytes_ + (rows + 1) * sums_stride_;
    scratch_bytes = table_start_ + round_up(8 * (rows * taps + kMostPairedRows), 64);
    for (const DepthBlock& block : blocks_) {
      scaled_starts_.push_back(scratch_bytes);
      if (paired_) scratch_bytes += paired_->scratch_bytes(rows, block.size());
    }
    if (has_transposed_rows(kernel)) {
      turn_ = transpose_function(jit, {});
      depth_stride_ = byte_stride(kernel.operands[0], -1);
      // The spare line spreads the rows over the cache's sets.
      turned_stride_ = round_up(4 * shape_.depth, 128) + 64;
      turned_start_ = round_up(scratch_bytes, 64);
      scratch_bytes = turned_start_ + rows * turned_stride_;
      unpaired_ = make_strided_step(kernel, context, shape_);
      scratch_bytes = std::max(scratch_bytes, unpaired_->scratch_bytes);
    }
    cycles = shape_.batches * product_cycles(jit.target, shape_.sums, shape_.rows, shape_.columns,
                                             shape_.whole_depth() + cost(kernel.body));
  }

  void run(const Worker& worker) const override {
    if (unpaired_ && paired_ && !is_worth_turning(worker, *paired_)) return unpaired_->run(worker);
    const auto [tiles, panels] =
        grid_share(worker, shape_.batches * tiles_.count(), panels_, chunk_tiles_,
                   kRowPrice + (paired_ ? 1 : 0), shape_.whole_depth());
    if (panels.size() == 0) return;
    Geometry::for_each_chunk(tiles, tiles_.count(), chunk_tiles_, [&](int64_t batch, Range chunk) {
      run_chunk({worker, batch, chunk, {tiles_[chunk.begin].begin, tiles_[chunk.end - 1].end}},
                panels);
    });
  }

 private:
  struct Chunk {
    const Worker& worker;
    int64_t batch = 0;
    Range tiles, rows;
    // What rows are scaled to: the mean square of a typical column. 0 if they are not paired.
    float mean_square = 0;
  };

  const std::byte** table(const Chunk& chunk) const {
    return reinterpret_cast<const std::byte**>(chunk.worker.scratch + table_start_);
  }
  const std::byte* weights(const Chunk& chunk) const {
    return chunk.worker.slots[1] + shape_.b[chunk.batch];
  }
  int64_t packed_offset(int64_t panel, int64_t depth) const {
    return (panel * shape_.whole_depth() + depth) * packed_row_bytes_;
  }

  const std::byte* fetch(const Chunk& chunk, int64_t panel, const DepthBlock& block) const {
    if (!shape_.packer) return weights(chunk) + packed_offset(panel, shape_.start(block));
    (*shape_.packer)(weights(chunk), panel, block.depth, chunk.worker.scratch);
    return chunk.worker.scratch;
  }

  // As much as a block, of what is wanted soon.
  Ahead ahead(const Chunk& chunk, int64_t panel, const DepthBlock& block) const {
    if (!shape_.packer)
      return {weights(chunk) + packed_offset(panel, shape_.start(block) + block.size())};
    const Packer& packer = *shape_.packer;
    const std::byte* start = weights(chunk) + panel * panel_ * packer.column_stride;
    const std::byte* next = start + panel_ * packer.column_stride;
    // The columns of the next panel are one run of memory, if their elements lie side by side.
    if (packer.has_whole_columns()) return {next + block.depth.begin * row_bytes_};
    return {&block == &blocks_.back() ? next : start + block.depth.end * packer.depth_stride,
            packer.depth_stride};
  }

  // A tensor times its own transposition is expected to be symmetric, which pairing would spoil.
  static bool is_square(const Worker& worker) { return worker.slots[0] == worker.slots[1]; }

  // Judges by the first tile of the first block, so that all workers agree. The gradients of a
  // classifier's weights fail, since a few tokens make up each row, and so do those behind a ReLU.
  bool is_worth_turning(const Worker& worker, const PairedProducts& paired) const {
    if (is_square(worker)) return false;
    Chunk sample{worker, 0, {}, {0, paired.tile_rows}};
    const std::byte* panel = fetch(sample, 0, blocks_[0]);
    sample.mean_square = paired.mean_square(panel, blocks_[0].size(), worker.scratch);
    if (sample.mean_square == 0) return false;
    locate_rows(sample, blocks_[0].size());
    PairedProducts::Block part = part_of_chunk(sample, blocks_[0]);
    part.operands.b = panel;
    paired.add_rows(part, 0);
    return paired.suits(part, worker.scratch);
  }

  // Fills the table. Rows that lie side by side are first copied, as far as `depth`.
  void locate_rows(const Chunk& chunk, int64_t depth) const {
    shape_.windows.locate(chunk.worker.slots[0] + shape_.a[chunk.batch], padding_.data(),
                          chunk.rows, table(chunk));
    if (turn_) turn_rows(chunk, depth);
    // The last paired tile may have rows to spare.
    const int64_t entries = chunk.rows.size() * shape_.windows.taps();
    std::fill_n(table(chunk) + entries, kMostPairedRows, table(chunk)[entries - 1]);
  }

  void run_chunk(Chunk chunk, Range panels) const {
    const Worker& worker = chunk.worker;
    locate_rows(chunk, shape_.depth);
    if (paired_ && !is_square(worker)) scale_rows(chunk, *paired_);

    std::byte* sums = worker.scratch + kBlockDepth * row_bytes_;
    for (int64_t first = panels.begin; first < panels.end; first += kEpiloguePanels) {
      const int64_t end = std::min(panels.end, first + kEpiloguePanels);
      for (int64_t panel = first; panel < end; ++panel) {
        for (const DepthBlock& block : blocks_) {
          PairedProducts::Block part = part_of_chunk(chunk, block);
          part.operands.b = fetch(chunk, panel, block);
          part.operands.sums = sums + (panel - first) * row_bytes_;
          const Ahead next = ahead(chunk, panel, block);
          if (!paired_ || chunk.mean_square == 0 ||
              !paired_->multiply(part, chunk.worker.scratch, next))
            multiply(chunk, part.operands, std::min(panel_, shape_.columns - panel * panel_), next);
        }
      }
      const int64_t row = chunk.batch * shape_.batch_rows,
                    column = chunk.batch * shape_.batch_columns;
      epilogue_(worker.slots, {row + chunk.rows.begin, row + chunk.rows.end},
                {column + first * panel_, column + std::min(shape_.columns, end * panel_)}, sums,
                sums_stride_);
    }
  }

  void turn_rows(const Chunk& chunk, int64_t depth) const {
    std::byte* turned = chunk.worker.scratch + turned_start_;
    const int64_t lanes = panel_ / 2;
    std::array<const std::byte*, 16> lines{};
    for (int64_t k = 0; k < depth; k += lanes) {
      for (int64_t i = 0; i < lanes; ++i)
        lines[i] = table(chunk)[0] + std::min(k + i, depth - 1) * depth_stride_;
      turn_({lines.data(), lanes, 0, chunk.rows.size(), turned + 4 * k, turned_stride_});
    }
    for (int64_t row = 0; row < chunk.rows.size(); ++row)
      table(chunk)[row] = turned + row * turned_stride_;
  }

  PairedProducts::Block part_of_chunk(const Chunk& chunk, const DepthBlock& block) const {
    return {{.a = table(chunk) + block.taps.begin * chunk.rows.size(),
             .a_stride = 8 * chunk.rows.size(),
             .a_offset = element_bytes_ * block.depth.begin,
             .blocks = block.taps.size(),
             .depth = block.depth.size(),
             .sums_stride = sums_stride_,
             .resume = shape_.start(block),
             .odd = shape_.odd_end(block.depth)},
            chunk.rows.size(),
            chunk.mean_square,
            chunk.worker.scratch + scaled_starts_[&block - blocks_.data()]};
  }

  void multiply(const Chunk& chunk, TileArguments tile, int64_t columns, Ahead next) const {
    const std::byte* b = tile.b;
    std::byte* sums = tile.sums;
    tile.prefetch_offset = next.start - b;
    tile.prefetch_step =
        next.stride != 0 ? next.stride : prefetch_step(packed_row_bytes_, chunk.tiles.size());
    for (int64_t i = chunk.tiles.begin; i < chunk.tiles.end; i += tile.row_tiles) {
      const int64_t height = tiles_.height(i);
      // A tile fetches a line for every two of the block's rows, so two tiles fetch all of a
      // strided one.
      const int64_t fetching = next.stride != 0 ? chunk.tiles.begin + 2 : chunk.tiles.end;
      if (i >= fetching) tile.prefetch_step = 0;
      tile.row_tiles =
          std::min({tiles_.alike(i), chunk.tiles.end - i, i < fetching ? fetching - i : INT64_MAX});
      tile.prefetch_stride = tile.blocks * tile.depth / 2 * tile.prefetch_step;
      products_[height](tile, columns);
      tile.a += tile.row_tiles * height;
      tile.b = b;
      tile.sums = sums += tile.row_tiles * height * sums_stride_;
      tile.prefetch_offset += tile.row_tiles * tile.prefetch_stride;
    }
  }

  void scale_rows(Chunk& chunk, const PairedProducts& paired) const {
    chunk.mean_square =
        paired.mean_square(fetch(chunk, 0, blocks_[0]), blocks_[0].size(), chunk.worker.scratch);
    // A tile at a time, so that rows are read from end to end.
    for (int64_t row = 0; row < chunk.rows.size() && chunk.mean_square != 0;
         row += paired.tile_rows) {
      for (const DepthBlock& block : blocks_) paired.add_rows(part_of_chunk(chunk, block), row);
    }
  }

  Geometry shape_;
  DType weights_;
  int64_t element_bytes_, panel_, panels_, row_bytes_, packed_row_bytes_;
  std::vector<DepthBlock> blocks_;
  std::vector<std::byte> padding_;
  RowTiles tiles_;
  TileProducts products_;
  Epilogue epilogue_;

  std::optional<PairedProducts> paired_;
  // For rows that lie side by side.
  std::unique_ptr<Step> unpaired_;
  Function<TransposeArguments> turn_;
  int64_t depth_stride_ = 0, turned_start_ = 0, turned_stride_ = 0;
  int64_t chunk_tiles_ = 0, sums_stride_ = 0;
  // The scratch memory holds a packed or widened block, the sums, the rows' addresses, the
  // scaled rows and the turned ones.
  int64_t table_start_ = 0;
  std::vector<int64_t> scaled_starts_;  // For each block.
};

}  // namespace

bool pays_to_pair(const Kernel& kernel, const Geometry& shape, const Target& target) {
  const Access& b = kernel.operands[1];
  // In training the weights are activations. Pairing pays for packing those only with 32 registers.
  const bool suits_operands =
      (b.is_weight && !has_transposed_rows(kernel)) ||
      (shape.packer && target.vector_registers > 16 && shape.depth <= kMostPackedDepth);
  return target.spare_adders && suits_operands && b.type.dtype != DType::BF16 &&
         shape.sums == DType::F32 && shape.rows >= kLeastPairedRows &&
         shape.whole_depth() >= kLeastPairedDepth && shape.columns >= kLeastPairedColumns &&
         (shape.windows.taps() == 1 || shape.depth % kPairedPeriod == 0);
}

bool suits_panel_step(const Kernel& kernel, const Geometry& shape, const Target& target) {
  const bool few_rows = shape.rows >= kFewRows.begin && shape.rows < kFewRows.end &&
                        shape.whole_depth() >= kLeastDepth;
  return shape.packer || (kernel.operands[0].type.dtype == DType::F32 &&
                          (few_rows || pays_to_pair(kernel, shape, target)));
}

std::unique_ptr<Step> make_panel_step(const Kernel& kernel, const StepContext& context,
                                      Geometry geometry) {
  return std::make_unique<PanelStep>(kernel, context, std::move(geometry));
}

}  // namespace glow::cpu
