// Matmul and convolution in F32, one panel at a time. A block of the panel stays in the first-level
// cache while a chunk of rows passes over it. That suits weights which are read in place, since
// each block is packed just before it is used, and paired products, whose tiles are short.
#include <cmath>

#include "backends/cpu/steps/geometry.h"

namespace glow::cpu {
namespace {

// Of a panel's block, which shares the first-level cache with a tile's rows. Paired products are 3%
// slower with 24 KB on Zen 3.
constexpr int64_t kBlockBytes = 16 << 10;
// Rows that pass over a block. Twice as many gain nothing.
constexpr int64_t kChunkRows = 144;
constexpr int64_t kMostScaledBytes = 3 << 20;
// Panels whose sums go to the epilogue together.
constexpr int64_t kEpiloguePanels = 4;
// Below these, measuring the columns, finishing the tiles or scaling the rows eats up the 20% that
// paired products save.
constexpr int64_t kLeastPairedRows = 32, kLeastPairedDepth = 128, kLeastPairedColumns = 96;
// With so few rows the weights' way from memory counts most, and small blocks start sooner: 10% on
// MiniLM. With still fewer, tiles need several panels to cover their latency.
constexpr Range kFewRows{5, 48};

// A column's error grows with the ratio of its magnitude to the rows', either way. This bounds the
// ratio's square.
constexpr float kMostImbalance = 32;
// The largest of a row's sums in a panel has at least this share of what independent elements give.
constexpr float kLeastSum = 0.25F;
constexpr float kMostSquares = 0x1p40F;

bool pays_to_pair(const Geometry& shape, const Target& target) {
  return target.spare_adders && shape.rows >= kLeastPairedRows &&
         shape.whole_depth() >= kLeastPairedDepth && shape.columns >= kLeastPairedColumns &&
         (shape.windows.taps() == 1 || shape.depth % kPairedPeriod == 0);
}

class PanelStep final : public Step {
 public:
  PanelStep(const Kernel& kernel, const StepContext& context, Geometry geometry)
      : shape_(std::move(geometry)),
        paired_(pays_to_pair(shape_, context.jit.target)),
        panel_(context.jit.target.panel(DType::F32)),
        panels_(ceil_div(shape_.columns, panel_)),
        row_bytes_(context.jit.target.panel_bytes()),
        blocks_(depth_blocks(shape_.windows.taps(), shape_.depth, kBlockBytes / row_bytes_)),
        padding_(kernel.anchor.value().is<op::Conv>() ? 4 * shape_.depth : 0),
        tiles_{shape_.rows},
        products_(context.jit, DType::F32, tiles_),
        epilogue_(context, kernel.body, DType::F32, shape_.columns) {
    Jit& jit = context.jit;

    int64_t tile_bytes = 8 * kPairedRows * shape_.windows.taps();
    if (paired_) {
      scale_rows_ = paired_rows_function(jit);
      measure_columns_ = paired_columns_function(jit);
      paired_product_ = paired_function(jit);
      refused_product_ = TileProduct(jit, DType::F32, kPairedRows);
      for (const DepthBlock& block : blocks_) tile_bytes += paired_tile_bytes(block.size());
    }
    const int64_t most_rows = std::min(kChunkRows, kMostScaledBytes / tile_bytes * kPairedRows);
    chunk_tiles_ = std::clamp<int64_t>(most_rows / kTileRows, 1, tiles_.count());
    const int64_t rows = round_up(chunk_tiles_ * kTileRows, kPairedRows);
    sums_stride_ = kEpiloguePanels * row_bytes_;
    table_start_ = kBlockBytes + rows * sums_stride_;
    scaled_start_ = table_start_ + round_up(8 * (rows * shape_.windows.taps() + kPairedRows), 64);
    scratch_bytes = scaled_start_ + rows / kPairedRows * tile_bytes;
    cycles = shape_.batches * product_cycles(jit.target, DType::F32, shape_.rows, shape_.columns,
                                             shape_.whole_depth() + cost(kernel.body));
  }

  void run(const Worker& worker) const override {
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

  struct Ahead {
    const std::byte* start = nullptr;
    int64_t stride = 0;  // Of its cache lines, or 0 if it is one run.
  };

  // One block of one panel, and where its sums go.
  struct Pass {
    const DepthBlock& block;
    const std::byte* b;
    std::byte* sums;
    Ahead ahead;
  };

  const std::byte** table(const Chunk& chunk) const {
    return reinterpret_cast<const std::byte**>(chunk.worker.scratch + table_start_);
  }
  const std::byte* weights(const Chunk& chunk) const {
    return chunk.worker.slots[1] + shape_.b[chunk.batch];
  }
  int64_t packed_offset(int64_t panel, int64_t depth) const {
    return (panel * shape_.whole_depth() + depth) * row_bytes_;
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
    if (packer.depth_stride == 4) return {next + block.depth.begin * row_bytes_};
    return {&block == &blocks_.back() ? next : start + block.depth.end * packer.depth_stride,
            packer.depth_stride};
  }

  void run_chunk(Chunk chunk, Range panels) const {
    const Worker& worker = chunk.worker;
    const int64_t entries = chunk.rows.size() * shape_.windows.taps();
    shape_.windows.locate(worker.slots[0] + shape_.a[chunk.batch], padding_.data(), chunk.rows,
                          table(chunk));
    // The last paired tile may have rows to spare.
    std::fill_n(table(chunk) + entries, kPairedRows, table(chunk)[entries - 1]);
    if (paired_) scale_rows(chunk);

    std::byte* sums = worker.scratch + kBlockBytes;
    for (int64_t first = panels.begin; first < panels.end; first += kEpiloguePanels) {
      const int64_t end = std::min(panels.end, first + kEpiloguePanels);
      for (int64_t panel = first; panel < end; ++panel) {
        std::byte* scaled = worker.scratch + scaled_start_;

        for (const DepthBlock& block : blocks_) {
          const Pass pass{block, fetch(chunk, panel, block), sums + (panel - first) * row_bytes_,
                          ahead(chunk, panel, block)};
          if (chunk.mean_square == 0 || !multiply_in_pairs(chunk, pass, scaled))
            multiply(chunk, pass);
          scaled += scaled_bytes(chunk, block);
        }
      }
      const int64_t row = chunk.batch * shape_.batch_rows,
                    column = chunk.batch * shape_.batch_columns;
      epilogue_(worker.slots, {row + chunk.rows.begin, row + chunk.rows.end},
                {column + first * panel_, column + std::min(shape_.columns, end * panel_)}, sums,
                sums_stride_);
    }
  }

  // For the tile that starts `row` rows into the chunk.
  TileArguments plain_tile(const Chunk& chunk, const Pass& pass, int64_t row) const {
    return {.a = table(chunk) + pass.block.taps.begin * chunk.rows.size() + row,
            .a_stride = 8 * chunk.rows.size(),
            .a_offset = 4 * pass.block.depth.begin,
            .blocks = pass.block.taps.size(),
            .depth = pass.block.depth.size(),
            .b = pass.b,
            .sums = pass.sums + row * sums_stride_,
            .sums_stride = sums_stride_,
            .resume = shape_.start(pass.block)};
  }

  void multiply(const Chunk& chunk, const Pass& pass) const {
    TileArguments tile = plain_tile(chunk, pass, 0);
    tile.prefetch_offset = pass.ahead.start - pass.b;
    tile.prefetch_step =
        pass.ahead.stride != 0 ? pass.ahead.stride : prefetch_step(row_bytes_, chunk.tiles.size());
    for (int64_t i = chunk.tiles.begin; i < chunk.tiles.end; ++i) {
      const int64_t height = tiles_.height(i);
      products_[height](tile, 1);
      tile.a += height;
      tile.sums += height * sums_stride_;
      tile.prefetch_offset += pass.block.size() / 2 * tile.prefetch_step;
      if (pass.ahead.stride != 0 && i > chunk.tiles.begin) tile.prefetch_step = 0;
    }
  }

  static int64_t paired_tiles(const Chunk& chunk) {
    return ceil_div(chunk.rows.size(), kPairedRows);
  }
  static int64_t scaled_bytes(const Chunk& chunk, const DepthBlock& block) {
    return paired_tiles(chunk) * paired_tile_bytes(block.size());
  }

  void scale_rows(Chunk& chunk) const {
    PairedColumns columns;
    measure_columns_({fetch(chunk, 0, blocks_[0]), blocks_[0].size(), &columns});
    const auto squares = std::span(columns.squares).first(panel_);
    if (!std::ranges::all_of(squares, [](float sum) { return sum < kMostSquares; })) return;
    const auto median = squares.begin() + panel_ / 2;
    std::ranges::nth_element(squares, median);
    if (*median < 1 / kMostSquares) return;
    chunk.mean_square = *median / static_cast<float>(blocks_[0].size());

    // A tile at a time, so that rows are read from end to end.
    for (int64_t i = 0; i < paired_tiles(chunk); ++i) {
      std::byte* scaled = chunk.worker.scratch + scaled_start_;
      for (const DepthBlock& block : blocks_) {
        const TileArguments rows = plain_tile(chunk, {block}, i * kPairedRows);
        const float wanted = chunk.mean_square * static_cast<float>(block.size());
        scale_rows_({rows.a, rows.a_stride, rows.a_offset, rows.blocks, rows.depth, &wanted,
                     reinterpret_cast<PairedTile*>(scaled + i * paired_tile_bytes(block.size()))});
        scaled += scaled_bytes(chunk, block);
      }
    }
  }

  // Returns false, having done nothing, if the panel's columns are not fit for it.
  bool multiply_in_pairs(const Chunk& chunk, const Pass& pass, std::byte* scaled) const {
    const int64_t depth = pass.block.size(), count = paired_tiles(chunk);
    PairedColumns columns;
    measure_columns_({pass.b, depth, &columns});
    const float wanted = chunk.mean_square * static_cast<float>(depth);
    const auto is_balanced = [&](float sum) {
      return sum < wanted * kMostImbalance && sum > wanted / kMostImbalance;
    };
    if (!std::ranges::all_of(std::span(columns.squares).first(panel_), is_balanced)) return false;
    const float least = kLeastSum * chunk.mean_square * std::sqrt(static_cast<float>(depth));
    int64_t done = 0;
    PairedArguments product{.tile_bytes = paired_tile_bytes(depth),
                            .depth = depth,
                            .b = pass.b,
                            .columns = &columns,
                            .least = &least,
                            .sums_stride = sums_stride_,
                            .resume = shape_.start(pass.block),
                            .done = &done};
    // Each tile fetches a line for each period.
    const bool scattered = pass.ahead.stride != 0;
    const int64_t fetching = scattered ? std::min<int64_t>(count, kPairedPeriod) : count;
    const int64_t step = scattered
                             ? pass.ahead.stride
                             : std::min<int64_t>(64, ceil_div(kPairedPeriod * row_bytes_, count));
    const auto tile_at = [&](int64_t i) {
      return reinterpret_cast<PairedTile*>(scaled + i * product.tile_bytes);
    };
    for (int64_t i = 0; i < count;) {
      product.first = tile_at(i);
      product.tiles = (i < fetching ? fetching : count) - i;
      product.sums = pass.sums + i * kPairedRows * sums_stride_;
      product.prefetch = pass.ahead.start + std::min(i, fetching) * (depth / kPairedPeriod) * step;
      product.prefetch_step = i < fetching ? step : 0;
      paired_product_(product);
      i += done;
      if (done == product.tiles) continue;
      // It would most likely fail on the next panel too.
      tile_at(i)->refused = 1;
      TileArguments tile = plain_tile(chunk, pass, i++ * kPairedRows);
      refused_product_(tile, 1);
    }
    return true;
  }

  Geometry shape_;
  bool paired_;
  int64_t panel_, panels_, row_bytes_;
  std::vector<DepthBlock> blocks_;
  std::vector<std::byte> padding_;
  RowTiles tiles_;
  TileProducts products_;
  Epilogue epilogue_;

  Function<PairedRowsArguments> scale_rows_;
  Function<PairedColumnsArguments> measure_columns_;
  Function<PairedArguments> paired_product_;
  TileProduct refused_product_;
  int64_t chunk_tiles_ = 0, sums_stride_ = 0;
  // The scratch memory holds a packed block, the sums, the rows' addresses and the scaled rows.
  int64_t table_start_ = 0, scaled_start_ = 0;
};

}  // namespace

bool suits_panel_step(const Kernel& kernel, const Geometry& shape, const Target& target) {
  const auto is_f32 = [](const Access& operand) { return operand.type.dtype == DType::F32; };
  const bool few_rows = shape.rows >= kFewRows.begin && shape.rows < kFewRows.end &&
                        shape.whole_depth() >= kLeastPairedDepth;
  return std::ranges::all_of(kernel.operands, is_f32) &&
         (shape.packer || few_rows || pays_to_pair(shape, target));
}

std::unique_ptr<Step> make_panel_step(const Kernel& kernel, const StepContext& context,
                                      Geometry geometry) {
  return std::make_unique<PanelStep>(kernel, context, std::move(geometry));
}

}  // namespace glow::cpu
