// Matmul and convolution. A block of the packed weights stays in the second-level cache while tiles
// of rows, read in place, pass over it; meanwhile the next block is prefetched.
#include <bit>
#include <cstring>

#include "backends/cpu/steps/chain_step.h"
#include "backends/cpu/steps/geometry.h"
#include "torch_glow/passes/integer_panels.h"

namespace glow::cpu {
namespace {

// Halving or doubling any of these three changes ResNet-50 and the BERTs by under 2% on Zen 3.
// A tile's rows of this depth fit the first-level cache.
constexpr int64_t kBlockDepthBytes = 3072;
// The block in use and the one being prefetched share the second-level cache with the rows.
constexpr int64_t kBlocksPerCache = 4;
// Rows that pass over a block before the next is taken.
constexpr int64_t kChunkTiles = 48;
// For the addresses of those rows, and their widened copies.
constexpr int64_t kMostTableBytes = 1 << 20;
// Shallow tiles are made several in one call, as long as their rows and their sums fit this: 10 to
// 30% on convolutions of one to three channels, on Zen 5.
constexpr int64_t kRunBytes = 16 << 10;
// Many rows that meet few columns are prefetched this far ahead, in the weights' stead: up to 1.4
// times as fast on Zen 5.
constexpr int64_t kRowsAhead = 2048;

class ProductStep final : public LineStep {
 public:
  // Each batch has `lines` lines, and no tile reaches from one into the next.
  ProductStep(const Kernel& kernel, const StepContext& context, Geometry geometry, int64_t lines)
      : shape_(std::move(geometry)),
        lines_(lines),
        tiles_{shape_.rows / lines},
        weights_(tile_weights(kernel, context.jit.target)),
        element_bytes_(size_of(sum_type(weights_))),
        panel_(context.jit.target.panel(sum_type(weights_))),
        panels_(ceil_div(shape_.columns, panel_)),
        row_bytes_(panel_ * size_of(weights_)),
        panel_stride_(shape_.windows.taps() * shape_.depth * row_bytes_),
        blocks_(
            depth_blocks(shape_.windows.taps(), shape_.depth, kBlockDepthBytes / element_bytes_)),
        padding_bytes_(shape_.windows.pads() ? shape_.depth * element_bytes_ : 0),
        widen_(context.jit, shape_.form.bf16_pairs ? weights_ : kernel.operands[0].type.dtype,
               shape_.depth),
        finish_(context, kernel.body, weights_, tiles_, shape_.columns, shape_.whole_depth(),
                shape_.form) {
    const Target& target = context.jit.target;
    const int64_t taps = shape_.windows.taps();
    const int64_t block_bytes = blocks_[0].size() * row_bytes_;
    block_panels_ =
        std::clamp<int64_t>(target.l2_bytes / kBlocksPerCache / block_bytes / 4 * 4, 4, 32);
    const int64_t tile_bytes = kTileRows * taps * (8 + widen_.scratch_per_row());
    chunk_tiles_ =
        std::clamp<int64_t>(kMostTableBytes / tile_bytes, 1, std::min(kChunkTiles, tiles_.count()));
    table_bytes_ = round_up(chunk_tiles_ * tile_bytes + padding_bytes_, 64);
    if (weights_ == DType::I32) bounds_slot_ = kernel.operands.back().slot;
    sums_stride_ = std::min(block_panels_, panels_) * target.panel_bytes();
    run_tiles_ = std::clamp<int64_t>(
        kRunBytes / kTileRows / (shape_.whole_depth() * element_bytes_ + sums_stride_), 1,
        chunk_tiles_);
    scratch_bytes =
        table_bytes_ + (blocks_.size() > 1 ? chunk_tiles_ : run_tiles_) * kTileRows * sums_stride_;
    if (!kernel.operands[1].is_weight) last_activation_ = shape_.b[shape_.batches - 1];
    // A single row of floats, or of codes with VNNI, is bound by memory, which the processor
    // streams 7% faster unaided.
    streams_ =
        shape_.rows == 1 &&
        (is_float(weights_) || (weights_ == DType::I32 && target.integer_dot == IntegerDot::Vnni));
    fetches_rows_ = lines == 1 && taps == 1 && blocks_.size() == 1 && panels_ <= 2 &&
                    shape_.rows * shape_.depth * element_bytes_ >= target.l2_bytes;
    cycles =
        shape_.batches * product_cycles(target, sum_type(weights_), shape_.rows, shape_.columns,
                                        taps * shape_.depth + cost(kernel.body));
  }

  void run(const Worker& worker) const override {
    const int64_t count = tiles_.count();
    const auto [tiles, panels] = grid_share(worker, shape_.batches * lines_ * count, panels_,
                                            chunk_tiles_, kRowPrice, shape_.whole_depth());
    if (panels.size() == 0) return;
    Geometry::for_each_chunk(tiles, count, chunk_tiles_, [&](int64_t line, Range chunk) {
      run_chunk(worker, line, chunk, panels, 0);
    });
  }

  void run_line(const Worker& worker, int64_t line, int64_t ring_bytes) const override {
    Geometry::for_each_chunk(
        {0, tiles_.count()}, tiles_.count(), chunk_tiles_,
        [&](int64_t, Range chunk) { run_chunk(worker, line, chunk, {0, panels_}, ring_bytes); });
  }

 private:
  int64_t offset_of(const DepthBlock& block) const { return shape_.start(block) * row_bytes_; }

  int64_t bounds_of(const Worker& worker) const {
    const auto address = [&](int64_t slot) {
      return reinterpret_cast<int64_t>(worker.slots[slot]);
    };
    return address(bounds_slot_) -
           (address(1) >> std::countr_zero<uint64_t>(kRunDepth / kWordDepth * row_bytes_));
  }

  void prefetch_rows(TileArguments& tile, int64_t height) const {
    tile.prefetch_offset = tile.a[0] + kRowsAhead - tile.b;
    tile.prefetch_stride = height * (tile.a[std::min<int64_t>(1, height - 1)] - tile.a[0]);
    tile.prefetch_step =
        std::min(most_prefetch_step(row_bytes_), 2 * tile.prefetch_stride / tile.depth);
  }

  void run_chunk(const Worker& worker, int64_t line, Range tiles, Range panels,
                 int64_t ring_bytes) const {
    const int64_t batch = line / lines_, start = line % lines_ * tiles_.rows;
    const Range rows{start + tiles_[tiles.begin].begin, start + tiles_[tiles.end - 1].end};
    auto* table = reinterpret_cast<const std::byte**>(worker.scratch);
    // A ring holds a single line, in the place of the first.
    const int64_t skipped = ring_bytes > 0 ? start : 0;
    std::byte* padding = worker.scratch + table_bytes_ - padding_bytes_;
    if (padding_bytes_ > 0)
      std::memset(padding, weights_ == DType::I32 ? static_cast<int>(*worker.slots[2]) : 0,
                  padding_bytes_);
    shape_.windows.locate(worker.slots[0] + shape_.a[batch], padding,
                          {rows.begin - skipped, rows.end - skipped}, table);
    const int64_t entries = rows.size() * shape_.windows.taps();
    widen_({table, table + entries}, worker.scratch + 8 * entries);
    const std::byte* weights = worker.slots[1] + shape_.b[batch];
    const bool is_last_activation = shape_.b[batch] == last_activation_;

    TileArguments arguments{.a_stride = rows.size() * 8,
                            .panel_stride = panel_stride_,
                            .sums_stride = sums_stride_,
                            .bindings = finish_.bindings(worker.slots),
                            .bounds = bounds_of(worker)};
    for (int64_t panel = panels.begin; panel < panels.end; panel += block_panels_) {
      const int64_t width = std::min(block_panels_, panels.end - panel);
      const int64_t origin = batch * shape_.batch_columns;
      const Range columns{origin + panel * panel_,
                          origin + std::min(shape_.columns, (panel + width) * panel_)};
      for (const DepthBlock& block : blocks_) {
        const bool is_last = &block == &blocks_.back();
        const std::byte* b = weights + panel * panel_stride_ + offset_of(block);
        arguments.a_offset = block.depth.begin * element_bytes_;
        arguments.blocks = block.taps.size();
        arguments.depth = block.depth.size();
        arguments.odd = shape_.odd_end(block.depth);
        arguments.resume = &block == &blocks_.front() ? 0 : 1;

        const int64_t steps = arguments.blocks * arguments.depth;
        // What follows the last block of weights is the next layer's first. What follows an
        // activation may be memory that another worker is writing.
        const bool ends = is_last && panel + width == panels_ && is_last_activation;
        const bool fetches = !streams_ && !ends;
        arguments.prefetch_step = fetches ? prefetch_step(row_bytes_, tiles.size()) : 0;
        arguments.prefetch_offset = !fetches  ? 0
                                    : is_last ? width * panel_stride_ - offset_of(block)
                                              : steps * row_bytes_;
        arguments.prefetch_stride = steps / 2 * arguments.prefetch_step;

        int64_t row = rows.begin;
        for (int64_t tile = tiles.begin; tile < tiles.end; tile += arguments.row_tiles) {
          arguments.row_tiles = std::min({run_tiles_, tiles_.alike(tile), tiles.end - tile});
          const int64_t count = tiles_.height(tile);
          arguments.a = table + block.taps.begin * rows.size() + (row - rows.begin);
          arguments.b = b;
          arguments.sums = worker.scratch + table_bytes_ +
                           (blocks_.size() > 1 ? (row - rows.begin) * sums_stride_ : 0);
          arguments.row = batch * shape_.batch_rows + row;
          if (fetches_rows_) prefetch_rows(arguments, count);
          if (is_last) {
            finish_(arguments, count, columns);
          } else {
            finish_.products[count](arguments, columns.size());
          }
          arguments.prefetch_offset += arguments.row_tiles * arguments.prefetch_stride;
          row += arguments.row_tiles * count;
        }
      }
    }
  }

  Geometry shape_;
  int64_t lines_;
  RowTiles tiles_;
  DType weights_;
  int64_t element_bytes_, panel_, panels_, row_bytes_, panel_stride_;
  std::vector<DepthBlock> blocks_;
  int64_t padding_bytes_;
  RowConverter widen_;
  TileFinisher finish_;
  bool streams_ = false, fetches_rows_ = false;
  std::optional<int64_t> last_activation_;  // The offset of the last B, unless they are weights.
  int64_t block_panels_ = 0, chunk_tiles_ = 0, run_tiles_ = 0, table_bytes_ = 0, sums_stride_ = 0,
          bounds_slot_ = 0;
};

}  // namespace

std::unique_ptr<Step> make_product_step(const Kernel& kernel, const StepContext& context) {
  Geometry geometry = geometry_of(kernel, context.jit);
  if (suits_strided_step(kernel, geometry, context.jit.target))
    return make_strided_step(kernel, context, std::move(geometry));
  if (!has_transposed_rows(kernel) && suits_dot_step(geometry, context.jit.target))
    return make_dot_step(kernel, context, std::move(geometry));
  if (suits_panel_step(kernel, geometry, context.jit.target))
    return make_panel_step(kernel, context, std::move(geometry));
  return std::make_unique<ProductStep>(kernel, context, std::move(geometry), 1);
}

std::unique_ptr<LineStep> make_product_lines(const Kernel& kernel, const StepContext& context) {
  const Shape& result = kernel.anchor.value().type.shape;
  return std::make_unique<ProductStep>(kernel, context, geometry_of(kernel, context.jit),
                                       result[0] * result[2]);
}

}  // namespace glow::cpu
