#include "backends/cpu/steps/tap_sums.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "backends/cpu/steps/tiles.h"
#include "torch_glow/kernels/winograd.h"

namespace glow::cpu {
namespace {

constexpr int64_t kMostTilePixels = 16;
// Of the gradient's packed rows, which stay in the first-level cache while all taps pass over them.
constexpr int64_t kPackedBytes = 24 << 10;
constexpr int64_t kMostTableEntries = 1 << 14, kLongestOuterSum = 256;

// Six rows of the widest tile fill the registers. A narrow one needs more to cover its latency:
// 30% for ten filters on Zen 5.
int64_t most_rows(const Target& target, int vectors, bool depthwise) {
  return depthwise || vectors > 2 ? 6 : std::min(16, target.vector_registers * 3 / 4 / vectors);
}

const op::WeightGradient& gradient_of(const Kernel& kernel) {
  return *kernel.anchor.value().as<op::WeightGradient>();
}

std::vector<Windows::Axis> input_axes(const Kernel& kernel) {
  const op::WeightGradient& gradient = gradient_of(kernel);
  return Windows::axes_of(gradient.conv, gradient.window, kernel.operands[0],
                          kernel.operands[1].type.shape);
}

// The gradient's own pixels, as windows of one.
std::vector<Windows::Axis> result_axes(const Kernel& kernel) {
  const Access& result = kernel.operands[1];
  std::vector<Windows::Axis> axes;
  for (int64_t axis = 0; axis < result.type.rank(); ++axis) {
    const int64_t extent = result.type.shape[axis];
    if (axis != 1) axes.push_back({extent, extent, byte_stride(result, axis)});
  }
  return axes;
}

const std::byte** table_at(std::byte* memory) {
  return reinterpret_cast<const std::byte**>(memory);
}

}  // namespace

OuterProducts::OuterProducts(Jit& jit, int64_t rows, int vectors, bool depthwise)
    : rows_(rows),
      tiles_(ceil_div(rows, most_rows(jit.target, vectors, depthwise))),
      row_bytes_(int64_t{vectors} * jit.target.vector_bytes),
      depthwise_(depthwise) {
  const auto least = static_cast<int>(rows / tiles_);
  functions_[0] = outer_function(jit, {least, vectors, depthwise});
  if (rows % tiles_ != 0) functions_[1] = outer_function(jit, {least + 1, vectors, depthwise});
}

void OuterProducts::operator()(OuterArguments& arguments, int64_t ahead_step) const {
  const int64_t least = rows_ / tiles_, taller = rows_ % tiles_;
  for (int64_t tile = 0; tile < tiles_; ++tile) {
    const int64_t extra = tile < taller ? 1 : 0, height = least + extra;
    functions_[extra](arguments);
    arguments.sums += height * row_bytes_;
    arguments.ahead_offset += ahead_step;
    arguments.stream += arguments.depth * arguments.stream_step;
    if (depthwise_) {
      arguments.pixels += height * arguments.depth;
    } else {
      arguments.offset += 4 * height;
    }
  }
}

DirectSums::Taps DirectSums::taps_of(const Kernel& kernel, bool depthwise) {
  std::vector<Windows::Axis> axes = input_axes(kernel);
  int64_t channels = kernel.anchor.value().type.shape[2];
  if (!depthwise) channels *= axes.back().join_taps(4 * channels);
  return {Windows(axes), channels};
}

DirectSums::DirectSums(const Kernel& kernel, Jit& jit, int vectors, bool depthwise)
    : depthwise_(depthwise),
      row_bytes_(int64_t{vectors} * jit.target.vector_bytes),
      input_stride_(input_axes(kernel).back().byte_stride * gradient_of(kernel).conv.stride.back()),
      gradient_stride_(byte_stride(kernel.operands[1], -1)),
      taps_(taps_of(kernel, depthwise)),
      results_(result_axes(kernel)),
      padding_(depthwise ? row_bytes_ : 4 * taps_.channels),
      products_(jit, depthwise ? taps_.windows.taps() : taps_.channels, vectors, depthwise) {
  const Shape& result = kernel.operands[1].type.shape;
  const int64_t taps = taps_.windows.taps();
  pixels = numel(result) / result[1];
  most_pixels = std::clamp<int64_t>(kMostTableEntries / taps, 1,
                                    std::min(kPackedBytes / row_bytes_, kLongestOuterSum));
  scratch_bytes = most_pixels * (row_bytes_ + 8 * (taps + 1));
  cycles_per_pixel = vectors * (taps * taps_.channels + 8) / (depthwise ? 1 : 2);
}

void DirectSums::operator()(std::span<const FilterBlock> blocks, Range range, bool resume) const {
  const FilterBlock& first = blocks.front();
  const int64_t count = range.size(), taps = taps_.windows.taps(), passes = depthwise_ ? 1 : taps;
  const std::byte** gradients = table_at(first.scratch + most_pixels * row_bytes_);
  const std::byte** inputs = gradients + count;
  results_.locate(first.gradient, nullptr, range, gradients);
  // The next chunk's gradient is one stream, if these blocks have most of each pixel.
  const int64_t steps = std::ssize(blocks) * passes * products_.tiles();
  const bool streams = 2 * std::ssize(blocks) * row_bytes_ > gradient_stride_;
  OuterArguments product{
      .depth = count,
      .b = first.scratch,
      .resume = resume ? 1 : 0,
      .stream = gradients[count - 1] + gradient_stride_,
      .stream_step = streams ? std::min<int64_t>(64, ceil_div(gradient_stride_, steps)) : 0};

  for (const FilterBlock& block : blocks) {
    const int64_t bytes = 4 * block.filters, offset = block.gradient - first.gradient;
    if (bytes < row_bytes_) std::memset(block.scratch, 0, count * row_bytes_);
    for (int64_t i = 0; i < count; ++i)
      std::memcpy(block.scratch + i * row_bytes_, gradients[i] + offset, bytes);
    const bool is_new_input = &block == &first || block.input != (&block)[-1].input;
    if (is_new_input) taps_.windows.locate(block.input, padding_.data(), range, inputs);
    product.sums = block.sums;
    for (int64_t tap = 0; tap < passes; ++tap) {
      product.pixels = inputs + tap * count;
      product.offset = 0;
      // The channels that the next chunk reads in this one's place.
      product.ahead = depthwise_ ? inputs + (taps - 1) * count : product.pixels;
      product.ahead_offset = count * input_stride_;
      products_(product, depthwise_ ? 64 : 4 * taps_.channels / products_.tiles());
    }
  }
}

WinogradSums::WinogradSums(const Kernel& kernel, Jit& jit, int vectors)
    : result_(kernel.operands[1].type.shape),
      tile_(gradient_of(kernel).conv.tile),
      points_(winograd_points(tile_[0]) * winograd_points(tile_[1])),
      channels_(kernel.operands[0].type.shape[1]),
      down_(ceil_div(result_[2], tile_[0])),
      across_(ceil_div(result_[3], tile_[1])),
      tiles_(result_[0] * down_ * across_),
      lanes_(jit.target.lanes(DType::F32)),
      row_bytes_(int64_t{vectors} * jit.target.vector_bytes),
      padding_(std::max(4 * channels_, row_bytes_)),
      transform_input_(winograd_input_function(jit, tile_, WinogradOperand::Pixels)),
      transform_gradient_(winograd_input_function(jit, tile_, WinogradOperand::Gradient)),
      add_to_taps_(winograd_taps_function(jit, tile_)),
      products_(jit, kWinogradSliver, vectors, false) {
  std::vector<Windows::Axis> inputs = input_axes(kernel), results = result_axes(kernel);
  for (size_t i : {0, 1}) {
    inputs[i + 1].cut_into_tiles(tile_[i]);
    results[i + 1].cut_into_tiles(tile_[i]);
  }
  inputs_ = Windows(inputs);
  gradients_ = Windows(results);

  chunks = ceil_div(tiles_, kWinogradChunk);
  const int64_t most = most_tiles_ = ceil_div(tiles_, chunks);
  for (auto [points, bytes] : {std::pair(&transformed_gradient_, most * row_bytes_),
                               std::pair(&transformed_input_, most * 4 * kWinogradSliver),
                               std::pair(&sums_, kWinogradSliver * row_bytes_)}) {
    *points = {staggered(bytes), scratch_bytes};
    scratch_bytes += points_ * points->stride;
  }
  tables_start_ = scratch_bytes;
  scratch_bytes += 8 * most * (points_ + 1);
  cycles = points_ * tiles_ * channels_ * vectors / 2;
}

void WinogradSums::operator()(const FilterBlock& block, Range range,
                              const DirectSums& direct) const {
  const auto clear = [&] { std::memset(block.sums, 0, kWinogradTaps * channels_ * row_bytes_); };
  clear();
  if (4 * block.filters < row_bytes_)
    std::memset(block.scratch, 0, points_ * transformed_gradient_.stride);
  std::array<float, kWinogradTaps * kWinogradSliver> magnitudes{};
  locate_inputs(block, part_of(tiles_, chunks, range.begin));
  for (int64_t chunk = range.begin; chunk < range.end; ++chunk) {
    add_chunk(block, part_of(tiles_, chunks, chunk),
              part_of(tiles_, chunks, std::min(chunk + 1, range.end - 1)), magnitudes.data());
  }
  if (is_sound(magnitudes.data())) return;
  clear();
  add_directly(
      block,
      {part_of(tiles_, chunks, range.begin).begin, part_of(tiles_, chunks, range.end - 1).end},
      direct);
}

// No chunk is longer than the one before it, so the table that is prefetched from is always filled.
void WinogradSums::locate_inputs(const FilterBlock& block, Range tiles) const {
  inputs_.locate(block.input, padding_.data(), tiles,
                 table_at(block.scratch + tables_start_) + most_tiles_);
}

void WinogradSums::add_chunk(const FilterBlock& block, Range tiles, Range next,
                             float* magnitudes) const {
  std::byte* gradient = block.scratch + transformed_gradient_.start;
  std::byte* input = block.scratch + transformed_input_.start;
  std::byte* sums = block.scratch + sums_.start;
  const int64_t count = tiles.size(), sliver_bytes = 4 * kWinogradSliver;
  const std::byte** rows = table_at(block.scratch + tables_start_);
  const std::byte** pixels = rows + most_tiles_;
  std::array<const std::byte*, kWinogradChunk * kMostTilePixels> results;
  gradients_.locate(block.gradient, padding_.data(), tiles, results.data());
  for (int64_t i = 0; i < count; ++i) {
    transform_gradient_({&results[i], 8 * count, block.filters, gradient + i * row_bytes_,
                         transformed_gradient_.stride});
    rows[i] = input + i * sliver_bytes;
  }
  gradients_.locate(block.gradient, padding_.data(), next, results.data());

  OuterArguments product{.pixels = rows, .depth = count, .stream = input};
  for (int64_t channel = 0; channel < channels_; channel += kWinogradSliver) {
    for (int64_t i = 0; i < count; ++i) {
      transform_input_({pixels + i, 8 * count, kWinogradSliver, input + i * sliver_bytes,
                        transformed_input_.stride, 4 * channel});
    }
    const bool is_last = channel + kWinogradSliver == channels_;
    if (is_last) locate_inputs(block, next);
    for (int64_t point = 0; point < points_; ++point) {
      product.offset = point * transformed_input_.stride;
      product.b = gradient + point * transformed_gradient_.stride;
      product.sums = sums + point * sums_.stride;
      product.ahead = pixels + point * count;
      product.ahead_offset = is_last ? 0 : 4 * channel + sliver_bytes;
      products_(product, 0);
      if (is_last) {
        const Range part = part_of(numel(tile_) * next.size(), points_, point);
        prefetch_all(std::span(results).subspan(part.begin, part.size()), 4 * block.filters);
      }
    }
    add_to_taps_({sums, sums_.stride, kWinogradSliver * row_bytes_,
                  block.sums + channel * row_bytes_, channels_ * row_bytes_, magnitudes});
  }
}

// NaNs and rounding errors spread over all the taps.
bool WinogradSums::is_sound(const float* magnitudes) const {
  std::array<float, kWinogradTaps> taps{};
  for (float& tap : taps) {
    tap = std::reduce(magnitudes, magnitudes + lanes_);
    magnitudes += lanes_;
  }
  return is_evenly_spread(std::ranges::min(taps), std::reduce(taps.begin(), taps.end()));
}

void WinogradSums::add_directly(const FilterBlock& block, Range tiles,
                                const DirectSums& direct) const {
  for (int64_t tile = tiles.begin; tile < tiles.end;) {
    const int64_t strip = tile / across_, first = tile % across_, top = strip % down_ * tile_[0];
    const int64_t count =
        std::min({across_ - first, tiles.end - tile, direct.most_pixels / tile_[1]});
    for (int64_t y = top; y < std::min(top + tile_[0], result_[2]); ++y) {
      const int64_t line = (strip / down_ * result_[2] + y) * result_[3];
      direct({&block, 1},
             {line + first * tile_[1], line + std::min((first + count) * tile_[1], result_[3])},
             true);
    }
    tile += count;
  }
}

}  // namespace glow::cpu
