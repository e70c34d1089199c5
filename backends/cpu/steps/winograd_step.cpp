// A 3x3 convolution in Winograd's domain. A worker transforms a chunk of tiles of pixels,
// multiplies them at each point with a block of output channels, and transforms that block back
// while it is still in the cache.
#include <cmath>
#include <limits>

#include "backends/cpu/steps/tiles.h"
#include "backends/cpu/steps/windows.h"
#include "torch_glow/kernels/winograd.h"

namespace glow::cpu {
namespace {

// In tiles of pixels. With fewer, the weights cannot be fetched as fast as they are used.
constexpr int64_t kLeastChunk = 24, kMostChunk = 96;
// Rounding errors spread over a tile. A pixel with less than this share of the tile's magnitude,
// such as one that should be exactly 0 or lies beside a huge value, would drown in them.
constexpr float kLeastShare = 0x1p-14F;
constexpr int64_t kMostPoints = winograd_points(4) * winograd_points(4);

// An odd number of cache lines, so that equal steps spread over the cache's sets.
constexpr int64_t staggered(int64_t bytes) { return (ceil_div(bytes, 64) | 1) * 64; }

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
        input_(winograd_input_function(context.jit, tile_)),
        output_(winograd_output_function(context.jit, tile_)),
        products_(context.jit, DType::F32, tiles_),
        epilogue_(context, kernel.body, DType::F32, result_[1]) {
    const Target& target = context.jit.target;
    std::vector<Windows::Axis> axes = Windows::axes_of(kernel);
    for (size_t i : {0, 1}) {
      axes[i + 1].stride = tile_[i];
      axes[i + 1].positions = i == 0 ? down_ : across_;
    }
    windows_ = Windows(axes);

    const int64_t chunk =
        std::clamp(target.l2_bytes / 3 / (4 * points_ * channels_), kLeastChunk, kMostChunk);
    chunk_ = std::min(chunk / kTileRows, tiles_.count());
    block_panels_ = std::min(panels_, kWinogradPixelBytes / panel_bytes_);
    pixels_ = {staggered(4 * channels_), staggered(chunk_ * kTileRows * staggered(4 * channels_))};
    sums_ = {block_panels_ * panel_bytes_,
             staggered(chunk_ * kTileRows * block_panels_ * panel_bytes_)};
    scratch_bytes =
        points_ * (pixels_.point + sums_.point) + tile_[0] * tile_[1] * kWinogradPixelBytes;
    cycles = points_ * product_cycles(target, DType::F32, tiles_.rows, result_[1], channels_);
  }

  void run(const Worker& worker) const override {
    // Each column of the grid transforms the same pixels again.
    const auto [tiles, panels] =
        grid_share(worker, tiles_.count(), panels_, chunk_, 4, 2 * channels_);
    if (tiles.size() == 0 || panels.size() == 0) return;
    const int64_t chunks = ceil_div(tiles.size(), chunk_);
    bool spoiled = false;
    for (int64_t i = 0; i < chunks; ++i) {
      const Range part = part_of(tiles.size(), chunks, i);
      run_chunk(worker, {tiles.begin + part.begin, tiles.begin + part.end}, panels, spoiled);
    }
    if (spoiled) *worker.spoiled = true;
  }

 private:
  // Of a tensor [point, tile of pixels, channel].
  struct PointStrides {
    int64_t row = 0, point = 0;
  };

  void run_chunk(const Worker& worker, Range tiles, Range panels, bool& spoiled) const {
    std::byte* pixels = worker.scratch;
    std::byte* sums = pixels + points_ * pixels_.point;
    const Range rows{tiles_[tiles.begin].begin, tiles_[tiles.end - 1].end};
    std::array<const std::byte*, std::max(kMostPoints, kMostChunk)> table{};
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      windows_.locate(worker.slots[0], padding_.data(), {row, row + 1}, table.data());
      input_({table.data(), channels_, pixels + (row - rows.begin) * pixels_.row, pixels_.point});
    }
    for (int64_t i = 0; i < rows.size(); ++i) table[i] = pixels + i * pixels_.row;

    const int64_t panel_stride = channels_ * panel_bytes_, point_stride = panels_ * panel_stride;
    TileArguments product{.depth = channels_,
                          .panel_stride = panel_stride,
                          .sums_stride = sums_.row,
                          .prefetch_step = prefetch_step(panel_bytes_, tiles.size())};
    for (int64_t panel = panels.begin; panel < panels.end; panel += block_panels_) {
      const int64_t width = std::min(block_panels_, panels.end - panel);
      const int64_t next_panel = panel + width < panels.end ? panel + width : panels.begin;
      for (int64_t point = 0; point < points_; ++point) {
        product.a_offset = point * pixels_.point;
        product.prefetch_offset = point + 1 < points_
                                      ? point_stride
                                      : (next_panel - panel) * panel_stride - point * point_stride;
        for (int64_t tile = tiles.begin, row = 0; tile < tiles.end; row += tiles_.height(tile++)) {
          product.a = table.data() + row;
          product.b = worker.slots[1] + point * point_stride + panel * panel_stride;
          product.sums = sums + point * sums_.point + row * sums_.row;
          products_[tiles_.height(tile)](product, width);
          product.prefetch_offset += channels_ / 2 * product.prefetch_step;
        }
      }
      finish_block(worker, rows, {panel, panel + width}, sums, spoiled);
    }
  }

  void finish_block(const Worker& worker, Range rows, Range panels, std::byte* sums,
                    bool& spoiled) const {
    std::byte* results = sums + points_ * sums_.point;
    std::array<float, kMostPoints> magnitudes;
    const Range columns{panels.begin * panel_bytes_ / 4,
                        std::min(result_[1], panels.end * panel_bytes_ / 4)};
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      output_({sums + (row - rows.begin) * sums_.row, sums_.point, panels.size() * panel_bytes_,
               results, magnitudes.data()});
      const int64_t image = row / (down_ * across_), top = row / across_ % down_ * tile_[0],
                    left = row % across_ * tile_[1];
      const int64_t width = std::min(tile_[1], result_[3] - left);
      float least = std::numeric_limits<float>::infinity(), total = 0;
      for (int64_t y = 0; y < std::min(tile_[0], result_[2] - top); ++y) {
        for (float magnitude : std::span(magnitudes).subspan(y * tile_[1], width)) {
          least = std::min(least, magnitude);
          total += magnitude;
        }
        const int64_t pixel = (image * result_[2] + top + y) * result_[3] + left;
        epilogue_(worker.slots, {pixel, pixel + width}, columns,
                  results + y * tile_[1] * kWinogradPixelBytes, kWinogradPixelBytes);
      }
      spoiled |= !std::isfinite(total) || least < total * kLeastShare;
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
  int64_t chunk_ = 0, block_panels_ = 0;
  PointStrides pixels_, sums_;
};

}  // namespace

std::unique_ptr<Step> make_winograd_step(const Kernel& kernel, const StepContext& context) {
  return std::make_unique<WinogradStep>(kernel, context);
}

}  // namespace glow::cpu
