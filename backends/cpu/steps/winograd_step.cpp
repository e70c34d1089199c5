// A 3x3 convolution in Winograd's domain. A worker transforms a chunk of tiles of pixels,
// multiplies them at each point with a block of output channels, and transforms that block back
// while it is still in the cache. Weights that change from call to call are transformed here too,
// and then a tile that comes out wrong is made again from their taps.
#include <limits>

#include "backends/cpu/steps/tiles.h"
#include "backends/cpu/steps/windows.h"
#include "torch_glow/kernels/winograd.h"

namespace glow::cpu {
namespace {

// In tiles of pixels. With fewer, the weights cannot be fetched as fast as they are used.
constexpr int64_t kLeastChunk = 24, kMostChunk = 96;
// For the points of weights that change, which a worker transforms for itself. Smaller ones are
// kept for all its chunks. Larger ones are made again for each chunk, which grows to twice this
// size. With a third of it, ResNet-18's layers take 10% longer on Zen 5; three times gains nothing.
constexpr int64_t kMostKeptBytes = 3 << 20;
// An input larger than this many second-level caches has its next chunk fetched during the
// products.
constexpr int64_t kLeastPrefetchedCaches = 2;
constexpr int64_t kMostPoints = winograd_points(4) * winograd_points(4);

// Weights that are still 3x3, in panels as for the direct algorithm.
class ChangingWeights {
 public:
  ChangingWeights(const Kernel& kernel, Jit& jit, const Shape& tile)
      : windows_(Windows::axes_of(kernel)),
        channels_(kernel.operands[0].type.shape[1]),
        tap_bytes_(channels_ * jit.target.panel_bytes()),
        pixels_(std::min(tile[1], kernel.anchor.value().type.shape[3])),
        transform_(winograd_input_function(jit, tile, WinogradOperand::Weights)),
        panel_(jit.target.panel(DType::F32)),
        product_(jit, DType::F32, pixels_, kWinogradPixelBytes / 4) {}

  // Into [points, panels, C, panel].
  void transform(const Worker& worker, Range panels, std::byte* points, int64_t stride) const {
    std::array<const std::byte*, kWinogradTaps> taps{};
    for (int64_t panel = panels.begin; panel < panels.end; ++panel, points += tap_bytes_) {
      for (int64_t tap = 0; tap < kWinogradTaps; ++tap) taps[tap] = tap_of(worker, panel, tap);
      transform_({taps.data(), 8, tap_bytes_ / 4, points, stride});
    }
  }

  bool are_plain(const Worker& worker, int64_t panels) const {
    const auto* bits = reinterpret_cast<const uint32_t*>(worker.slots[1]);
    return std::none_of(bits, bits + panels * kWinogradTaps * tap_bytes_ / 4,
                        [](uint32_t weight) { return (weight & kWinogradLowBits) != 0; });
  }

  // The direct sums of the pixels of one row of a tile that end before pixel `end`, and of as many
  // before them as a whole row has. Returns the first of all those.
  int64_t multiply(const Worker& worker, const std::byte* padding, int64_t end, Range panels,
                   std::byte* sums) const {
    std::array<const std::byte*, kWinogradTaps * kTileRows> table{};
    windows_.locate(worker.slots[0], padding, {end - pixels_, end}, table.data());
    for (int64_t tap = 0; tap < kWinogradTaps; ++tap) {
      TileArguments tile{.a = table.data() + tap * pixels_,
                         .depth = channels_,
                         .b = tap_of(worker, panels.begin, tap),
                         .panel_stride = kWinogradTaps * tap_bytes_,
                         .sums = sums,
                         .sums_stride = kWinogradPixelBytes,
                         .resume = tap};
      product_(tile, panels.size() * panel_);
    }
    return end - pixels_;
  }

 private:
  const std::byte* tap_of(const Worker& worker, int64_t panel, int64_t tap) const {
    return worker.slots[1] + (panel * kWinogradTaps + tap) * tap_bytes_;
  }

  Windows windows_;
  int64_t channels_, tap_bytes_, pixels_;
  Function<WinogradInputArguments> transform_;
  int64_t panel_;
  TileProduct product_;
};

class WinogradStep final : public Step {
 public:
  WinogradStep(const Kernel& kernel, const StepContext& context)
      : result_(kernel.anchor.value().type.shape),
        tile_(kernel.anchor.value().as<op::Conv>()->tile),
        points_(winograd_points(tile_[0]) * winograd_points(tile_[1])),
        channels_(kernel.operands[0].type.shape[1]),
        down_(ceil_div(result_[2], tile_[0])),
        across_(ceil_div(result_[3], tile_[1])),
        tiles_{result_[0] * down_ * across_},
        panel_bytes_(context.jit.target.panel_bytes()),
        panels_(ceil_div(4 * result_[1], panel_bytes_)),
        padding_(4 * channels_),
        input_(winograd_input_function(context.jit, tile_, WinogradOperand::Pixels)),
        output_(winograd_output_function(context.jit, tile_)),
        products_(context.jit, DType::F32, tiles_, panels_ * panel_bytes_ / 4),
        epilogue_(context, kernel.body, DType::F32, result_[1]) {
    const Target& target = context.jit.target;
    std::vector<Windows::Axis> axes = Windows::axes_of(kernel);
    for (size_t i : {0, 1}) axes[i + 1].cut_into_tiles(tile_[i]);
    windows_ = Windows(axes);

    block_panels_ = std::min(panels_, kWinogradPixelBytes / panel_bytes_);
    const int64_t row_bytes = 4 * points_ * channels_;
    int64_t chunk = std::clamp(target.l2_bytes / 3 / row_bytes, kLeastChunk, kMostChunk);
    weight_stride_ = panels_ * channels_ * panel_bytes_;
    if (!is_in_winograd_domain(kernel.operands[1].type.shape)) {
      changing_.emplace(kernel, context.jit, tile_);
      keeps_all_ = points_ * weight_stride_ <= kMostKeptBytes;
      if (!keeps_all_) chunk = std::max(chunk, 2 * kMostKeptBytes / row_bytes);
      weight_stride_ = staggered((keeps_all_ ? panels_ : block_panels_) * channels_ * panel_bytes_);
    }
    chunk_ = std::min(chunk / kTileRows, tiles_.count());
    pixels_ = {staggered(4 * channels_), staggered(chunk_ * kTileRows * staggered(4 * channels_))};
    sums_ = {block_panels_ * panel_bytes_,
             staggered(chunk_ * kTileRows * block_panels_ * panel_bytes_)};
    weights_start_ =
        points_ * (pixels_.point + sums_.point) + tile_[0] * tile_[1] * kWinogradPixelBytes;
    table_start_ = weights_start_ + (changing_ ? points_ * weight_stride_ : 0);
    scratch_bytes = table_start_ + 8 * points_ * chunk_ * kTileRows;
    prefetches_ = kernel.operands[0].type.bytes() > kLeastPrefetchedCaches * target.l2_bytes &&
                  chunk <= kMostChunk;
    cycles = points_ * product_cycles(target, DType::F32, tiles_.rows, result_[1], channels_);
  }

  void run(const Worker& worker) const override {
    // Each column of the grid transforms the same pixels again.
    const auto [tiles, panels] =
        grid_share(worker, tiles_.count(), panels_, chunk_, 4, 2 * channels_);
    if (tiles.size() == 0 || panels.size() == 0) return;
    Share share{worker, panels, changing_ && changing_->are_plain(worker, panels_)};
    if (keeps_all_)
      changing_->transform(worker, panels, worker.scratch + weights_start_, weight_stride_);
    const int64_t chunks = ceil_div(tiles.size(), chunk_);
    const auto chunk_of = [&, first = tiles.begin, count = tiles.size()](int64_t i) {
      const Range part = part_of(count, chunks, i);
      return Range{first + part.begin, first + part.end};
    };
    locate(worker, chunk_of(0));
    for (int64_t i = 0; i < chunks; ++i) {
      transform_pixels(worker, chunk_of(i));
      std::span<const std::byte*> next;
      if (i + 1 < chunks) next = locate(worker, chunk_of(i + 1));
      multiply(share, chunk_of(i), prefetches_ ? next : next.first(0));
    }
    if (share.spoiled) *worker.spoiled = true;
  }

 private:
  // Of a tensor [point, tile of pixels, channel].
  struct PointStrides {
    int64_t row = 0, point = 0;
  };

  struct Share {
    const Worker& worker;
    Range panels;
    bool wants_exact_sums = false, spoiled = false;
  };

  // The first point of a block of the weights.
  const std::byte* weights_of(const Share& share, Range block) const {
    const int64_t panel_stride = channels_ * panel_bytes_;
    if (!changing_) return share.worker.slots[1] + block.begin * panel_stride;
    std::byte* points = share.worker.scratch + weights_start_;
    if (keeps_all_) return points + (block.begin - share.panels.begin) * panel_stride;
    changing_->transform(share.worker, block, points, weight_stride_);
    return points;
  }

  Range rows_of(Range tiles) const {
    return {tiles_[tiles.begin].begin, tiles_[tiles.end - 1].end};
  }
  const std::byte** table_of(const Worker& worker) const {
    return reinterpret_cast<const std::byte**>(worker.scratch + table_start_);
  }

  std::span<const std::byte*> locate(const Worker& worker, Range tiles) const {
    const Range rows = rows_of(tiles);
    windows_.locate(worker.slots[0], padding_.data(), rows, table_of(worker));
    return {table_of(worker), static_cast<size_t>(points_ * rows.size())};
  }

  void transform_pixels(const Worker& worker, Range tiles) const {
    const int64_t count = rows_of(tiles).size();
    for (int64_t i = 0; i < count; ++i) {
      input_({table_of(worker) + i, 8 * count, channels_, worker.scratch + i * pixels_.row,
              pixels_.point});
    }
  }

  void multiply(Share& share, Range tiles, std::span<const std::byte*> to_prefetch) const {
    std::byte* pixels = share.worker.scratch;
    std::byte* sums = pixels + points_ * pixels_.point;
    const Range rows = rows_of(tiles), panels = share.panels;
    const size_t prefetched_each = ceil_div(
        std::ssize(to_prefetch), points_ * tiles.size() * ceil_div(panels.size(), block_panels_));
    std::array<const std::byte*, kTileRows> table{};
    for (int64_t i = 0; i < kTileRows; ++i) table[i] = pixels + i * pixels_.row;

    const int64_t panel_stride = channels_ * panel_bytes_;
    TileArguments product{.a = table.data(),
                          .depth = channels_,
                          .panel_stride = panel_stride,
                          .sums_stride = sums_.row,
                          .prefetch_step = prefetch_step(panel_bytes_, tiles.size())};
    for (int64_t panel = panels.begin; panel < panels.end; panel += block_panels_) {
      const int64_t width = std::min(block_panels_, panels.end - panel);
      const int64_t next_panel = changing_ && !keeps_all_     ? panel
                                 : panel + width < panels.end ? panel + width
                                                              : panels.begin;
      const std::byte* weights = weights_of(share, {panel, panel + width});
      for (int64_t point = 0; point < points_; ++point) {
        product.prefetch_offset =
            point + 1 < points_ ? weight_stride_
                                : (next_panel - panel) * panel_stride - point * weight_stride_;
        for (int64_t tile = tiles.begin, row = 0; tile < tiles.end; row += tiles_.height(tile++)) {
          product.a_offset = point * pixels_.point + row * pixels_.row;
          product.b = weights + point * weight_stride_;
          product.sums = sums + point * sums_.point + row * sums_.row;
          products_[tiles_.height(tile)](product, width * panel_bytes_ / 4);
          product.prefetch_offset += channels_ / 2 * product.prefetch_step;
          const size_t count = std::min(prefetched_each, to_prefetch.size());
          prefetch_all(to_prefetch.first(count), 4 * channels_);
          to_prefetch = to_prefetch.subspan(count);
        }
      }
      for (int64_t row = rows.begin; row < rows.end; ++row)
        finish_tile(share, row, {panel, panel + width}, sums + (row - rows.begin) * sums_.row);
    }
  }

  void finish_tile(Share& share, int64_t tile, Range panels, const std::byte* sums) const {
    const Worker& worker = share.worker;
    std::byte* results = worker.scratch + points_ * (pixels_.point + sums_.point);
    std::array<float, kMostPoints> magnitudes;
    output_({sums, sums_.point, panels.size() * panel_bytes_, results, magnitudes.data()});
    const int64_t image = tile / (down_ * across_), top = tile / across_ % down_ * tile_[0],
                  left = tile % across_ * tile_[1];
    const int64_t height = std::min(tile_[0], result_[2] - top),
                  width = std::min(tile_[1], result_[3] - left);
    float least = std::numeric_limits<float>::infinity(), total = 0;
    for (int64_t y = 0; y < height; ++y) {
      for (float magnitude : std::span(magnitudes).subspan(y * tile_[1], width)) {
        least = std::min(least, magnitude);
        total += magnitude;
      }
    }
    const bool is_sound = is_evenly_spread(least, total) && !share.wants_exact_sums;
    share.spoiled |= !is_sound && !changing_;

    const Range columns{panels.begin * panel_bytes_ / 4,
                        std::min(result_[1], panels.end * panel_bytes_ / 4)};
    for (int64_t y = 0; y < height; ++y) {
      const int64_t pixel = (image * result_[2] + top + y) * result_[3] + left;
      std::byte* line = results + y * tile_[1] * kWinogradPixelBytes;
      if (!is_sound && changing_) {
        const int64_t first =
            changing_->multiply(worker, padding_.data(), pixel + width, panels, line);
        line += (pixel - first) * kWinogradPixelBytes;
      }
      epilogue_(worker.slots, {pixel, pixel + width}, columns, line, kWinogradPixelBytes);
    }
  }

  Shape result_, tile_;
  int64_t points_, channels_, down_, across_;
  RowTiles tiles_;  // Each row is a tile of pixels.
  int64_t panel_bytes_, panels_;
  std::vector<std::byte> padding_;
  Function<WinogradInputArguments> input_;
  Function<WinogradOutputArguments> output_;
  TileProducts products_;
  Epilogue epilogue_;
  Windows windows_;
  std::optional<ChangingWeights> changing_;
  bool keeps_all_ = false;  // Of the changing weights' points, and not just a block's.
  bool prefetches_ = false;
  int64_t chunk_ = 0, block_panels_ = 0, table_start_ = 0;
  int64_t weight_stride_ = 0, weights_start_ = 0;  // Between points, and in the scratch memory.
  PointStrides pixels_, sums_;
};

}  // namespace

std::unique_ptr<Step> make_winograd_step(const Kernel& kernel, const StepContext& context) {
  return std::make_unique<WinogradStep>(kernel, context);
}

}  // namespace glow::cpu
