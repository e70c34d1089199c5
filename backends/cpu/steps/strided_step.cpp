// Matmuls whose operands lie as their makers left them: the gradients of a linear layer, small
// matrices in a batch, and a few rows times live weights whose columns lie side by side. The work
// is cut into parts, and each prefetches what the next one reads.
#include "backends/cpu/steps/geometry.h"

namespace glow::cpu {
namespace {

// Of a part. Halving or doubling any of these costs up to 5% on Zen 5.
constexpr int64_t kPartDepth = 256, kPartTiles = 64, kPartsPerCache = 4;
// A part that is streamed has runs of a page. Each adds to the sums, whose errors add up.
constexpr int64_t kStreamedDepth = 32, kStreamedColumns = 1024, kMostStreamedDepth = 1 << 15;
// An activation of up to so many bytes is taken to be in a cache. A single tile reads it 10% faster
// from there without prefetching, and 25% slower from memory.
constexpr int64_t kMostCachedBytes = 8 << 20;
// Rows of B that are no more bytes apart than this are as good as packed.
constexpr int64_t kNearRows = 256;
// Between two turns of prefetching.
constexpr int64_t kTurnPanels = 4;

// With more rows of A than these, packing B is faster on Zen 5.
int64_t most_streamed_rows(const Target& target) { return target.vector_registers > 16 ? 39 : 12; }

// Whether B's rows are read where they are, a few at a time from end to end.
bool streams(const Geometry& shape, const Target& target) {
  return shape.packer && !shape.packer->has_whole_columns() &&
         shape.packer->depth_stride > kNearRows && shape.depth <= kMostStreamedDepth &&
         shape.rows <= most_streamed_rows(target);
}

// Whether B's whole panels are read without being copied.
bool reads_in_place(const Geometry& shape, const Target& target) {
  if (!shape.packer) return true;
  if (shape.packer->has_whole_columns()) return false;
  // Pairs are then put together by every tile.
  if (shape.form.bf16_pairs &&
      (shape.rows > most_streamed_rows(target) || shape.columns < target.panel(shape.sums)))
    return false;
  return streams(shape, target) || shape.packer->depth_stride <= kNearRows;
}

class StridedStep final : public Step {
 public:
  StridedStep(const Kernel& kernel, const StepContext& context, Geometry geometry)
      : shape_(std::move(geometry)),
        in_place_(reads_in_place(shape_, context.jit.target)),
        form_{has_transposed_rows(kernel), true, shape_.form.bf16_pairs,
              shape_.form.bf16_pairs && in_place_},
        element_bytes_(size_of(shape_.sums)),
        row_stride_(byte_stride(kernel.operands[0], -2)),
        depth_stride_(form_.strided_a ? byte_stride(kernel.operands[0], -1) : element_bytes_),
        panel_(context.jit.target.panel(shape_.sums)),
        panels_(ceil_div(shape_.columns, panel_)),
        row_bytes_(context.jit.target.panel_bytes()),
        tiles_{shape_.rows},
        finish_(context, kernel.body, shape_.sums, tiles_, shape_.columns, shape_.depth, form_) {
    const Target& target = context.jit.target;
    const bool streamed = in_place_ && streams(shape_, target);
    if (form_.split_pairs) last_panel_.emplace(context.jit, kernel.operands[1], -2, -1);
    const Access& b = kernel.operands[1];
    prefetches_b_ =
        !streamed || b.is_weight || tiles_.count() > 1 || b.type.bytes() > kMostCachedBytes;
    // A step of the depth has this many of B's rows, whose elements are that much narrower.
    const int64_t rows = form_.split_pairs ? 2 : 1;
    blocks_ = depth_blocks(1, shape_.depth, streamed ? kStreamedDepth / rows : kPartDepth);
    const int64_t cached = target.l2_bytes / kPartsPerCache / (kPartDepth * row_bytes_);
    block_panels_ = std::min(panels_, streamed ? kStreamedColumns * rows / panel_
                                               : std::max(kTurnPanels, cached / 2 * 2));
    chunk_tiles_ = std::min(tiles_.count(), kPartTiles);
    // The spare line spreads a tile's rows over the cache's sets.
    sums_stride_ = block_panels_ * row_bytes_ + 64;
    sums_start_ = (in_place_ ? 1 : block_panels_) * blocks_[0].size() * row_bytes_;
    scratch_bytes =
        sums_start_ + (blocks_.size() > 1 ? chunk_tiles_ : 1) * kTileRows * sums_stride_;
    cycles = shape_.batches * product_cycles(target, shape_.sums, shape_.rows, shape_.columns,
                                             shape_.depth + cost(kernel.body));
  }

  void run(const Worker& worker) const override {
    const auto [tiles, panels] = grid_share(worker, shape_.batches * tiles_.count(), panels_,
                                            chunk_tiles_, kRowPrice, shape_.depth);
    if (panels.size() == 0) return;
    std::optional<Part> waiting;
    const int64_t count = ceil_div(panels.size(), block_panels_);
    // Tiles take two panels at once, if there are enough registers.
    const int64_t width = std::min(block_panels_, round_up(ceil_div(panels.size(), count), 2));
    Geometry::for_each_chunk(tiles, tiles_.count(), chunk_tiles_, [&](int64_t batch, Range chunk) {
      const std::byte *a = worker.slots[0] + shape_.a[batch],
                      *b = worker.slots[1] + shape_.b[batch];
      for (int64_t panel = panels.begin; panel < panels.end; panel += width) {
        for (const DepthBlock& block : blocks_) {
          const Part part{a,          b, batch, chunk, {panel, std::min(panels.end, panel + width)},
                          block.depth};
          if (waiting) multiply(worker, *waiting, &part);
          waiting = part;
        }
      }
    });
    if (waiting) multiply(worker, *waiting, nullptr);
  }

 private:
  struct Part {
    const std::byte *a = nullptr, *b = nullptr;  // The batch's matrices.
    int64_t batch = 0;
    Range tiles, panels, depth;
  };

  const std::byte* element_of_a(const Part& part, int64_t row) const {
    return part.a + row * row_stride_ + part.depth.begin * depth_stride_;
  }
  const std::byte* packed_panel(const Part& part, int64_t panel) const {
    return part.b + (panel * shape_.depth + part.depth.begin) * row_bytes_;
  }

  Region region_of_a(const Part& part) const {
    const Range rows{tiles_[part.tiles.begin].begin, tiles_[part.tiles.end - 1].end};
    const std::byte* start = element_of_a(part, rows.begin);
    if (form_.strided_a)
      return {start, part.depth.size(), element_bytes_ * rows.size(), depth_stride_};
    return {start, rows.size(), element_bytes_ * part.depth.size(), row_stride_};
  }

  Region region_of_b(const Part& part) const {
    if (shape_.packer) return shape_.packer->source(part.b, part.panels, part.depth);
    return {packed_panel(part, part.panels.begin), part.panels.size(),
            part.depth.size() * row_bytes_, shape_.depth * row_bytes_};
  }

  // Panels that lie evenly.
  struct Stretch {
    Range panels;
    const std::byte* b = nullptr;
    int64_t panel_stride = 0, step = 0;
  };

  // Those that are read where they are, and then those that have been copied.
  std::array<Stretch, 2> fetch(const Part& part, std::byte* scratch) const {
    const auto [first, end] = part.panels;
    if (!shape_.packer)
      return {
          Stretch{part.panels, packed_panel(part, first), shape_.depth * row_bytes_, row_bytes_}};
    const int64_t copied = in_place_ ? std::min(end, shape_.columns / panel_) : first;
    if (copied < end && last_panel_) {
      (*last_panel_)(part.b, copied,
                     {2 * part.depth.begin, 2 * part.depth.end - shape_.odd_end(part.depth)},
                     scratch);
    } else if (copied < end) {
      (*shape_.packer)(part.b, copied, part.depth, scratch, end - copied);
    }
    const int64_t step = shape_.packer->depth_stride,
                  across = panel_ * shape_.packer->column_stride;
    return {
        Stretch{{first, copied}, part.b + first * across + part.depth.begin * step, across, step},
        Stretch{{copied, end}, scratch, part.depth.size() * row_bytes_, row_bytes_}};
  }

  void multiply(const Worker& worker, const Part& part, const Part* next) const {
    const std::array<Stretch, 2> stretches = fetch(part, worker.scratch);
    const int64_t turns = part.tiles.size() * ceil_div(part.panels.size(), kTurnPanels);
    Prefetcher next_a(next != nullptr ? region_of_a(*next) : Region{}, turns);
    Prefetcher next_b(next != nullptr && prefetches_b_ ? region_of_b(*next) : Region{}, turns);

    std::array<const std::byte*, kTileRows> table{};
    TileArguments tile{.a = table.data(),
                       .depth = part.depth.size(),
                       .sums_stride = sums_stride_,
                       .resume = part.depth.begin,
                       .bindings = finish_.bindings(worker.slots),
                       .a_step = depth_stride_,
                       .odd = shape_.odd_end(part.depth)};
    std::byte* sums = worker.scratch + sums_start_;
    for (int64_t i = part.tiles.begin; i < part.tiles.end; ++i) {
      const Range rows = tiles_[i];
      for (int64_t r = 0; r < kTileRows; ++r) table[r] = element_of_a(part, rows.begin + r);
      tile.row = part.batch * shape_.rows + rows.begin;
      for (const auto& [panels, b, panel_stride, step] : stretches) {
        tile.panel_stride = panel_stride;
        tile.b_step = step;
        for (int64_t panel = panels.begin; panel < panels.end; panel += kTurnPanels) {
          next_a.take_turn();
          next_b.take_turn();
          const int64_t end = std::min(panels.end, panel + kTurnPanels);
          tile.b = b + (panel - panels.begin) * panel_stride;
          tile.sums = sums + (panel - part.panels.begin) * row_bytes_;
          const Range columns{panel * panel_, std::min(shape_.columns, end * panel_)};
          if (part.depth.end < shape_.depth) {
            finish_.products[rows.size()](tile, columns.size());
          } else {
            finish_(tile, rows.size(), columns);
          }
        }
      }
      if (blocks_.size() > 1) sums += rows.size() * sums_stride_;
    }
  }

  Geometry shape_;
  bool in_place_, prefetches_b_ = true;
  TileForm form_;
  int64_t element_bytes_, row_stride_, depth_stride_;  // A's.
  int64_t panel_, panels_, row_bytes_;
  RowTiles tiles_;
  TileFinisher finish_;
  std::optional<Packer> last_panel_;  // For split pairs, which it leaves so.
  std::vector<DepthBlock> blocks_;
  int64_t block_panels_ = 0, chunk_tiles_ = 0, sums_stride_ = 0, sums_start_ = 0;
};

}  // namespace

bool suits_strided_step(const Kernel& kernel, const Geometry& shape, const Target& target) {
  if (!kernel.anchor.value().is<op::MatMul>()) return false;
  if (pays_to_pair(kernel, shape, target)) return false;
  return has_transposed_rows(kernel) || streams(shape, target) ||
         (shape.packer && !kernel.operands[1].is_weight && !suits_dot_step(shape, target));
}

std::unique_ptr<Step> make_strided_step(const Kernel& kernel, const StepContext& context,
                                        Geometry geometry) {
  return std::make_unique<StridedStep>(kernel, context, std::move(geometry));
}

}  // namespace glow::cpu
