#include "backends/cpu/steps/tap_sums.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "backends/cpu/steps/tiles.h"
#include "torch_glow/kernels/winograd.h"

namespace glow::cpu {
namespace {

constexpr int64_t kOuterRows = 6;
// Of the gradient's packed rows, which stay in the first-level cache while all taps pass over them.
constexpr int64_t kPackedBytes = 24 << 10;
constexpr int64_t kMostTableEntries = 1 << 14, kLongestOuterSum = 256;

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
      tiles_(ceil_div(rows, kOuterRows)),
      row_bytes_(int64_t{vectors} * jit.target.vector_bytes),
      depthwise_(depthwise) {
  const auto least = static_cast<int>(rows / tiles_);
  functions_[0] = outer_function(jit, {least, vectors, depthwise});
  if (rows % tiles_ != 0) functions_[1] = outer_function(jit, {least + 1, vectors, depthwise});
}

void OuterProducts::operator()(OuterArguments arguments) const {
  const int64_t least = rows_ / tiles_, taller = rows_ % tiles_;
  for (int64_t tile = 0; tile < tiles_; ++tile) {
    const int64_t extra = tile < taller ? 1 : 0, height = least + extra;
    functions_[extra](arguments);
    arguments.sums += height * row_bytes_;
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
      taps_(taps_of(kernel, depthwise)),
      results_(result_axes(kernel)),
      padding_(depthwise ? row_bytes_ : 4 * taps_.channels),
      products_(jit, depthwise ? taps_.windows.taps() : taps_.channels, vectors, depthwise) {
  const Shape& result = kernel.operands[1].type.shape;
  const int64_t taps = taps_.windows.taps();
  pixels = numel(result) / result[1];
  most_pixels = std::clamp<int64_t>(kMostTableEntries / taps, 1,
                                    std::min(kPackedBytes / row_bytes_, kLongestOuterSum));
  scratch_bytes = most_pixels * (row_bytes_ + 8 * taps);
  cycles_per_pixel = vectors * (taps * taps_.channels + 8) / (depthwise ? 1 : 2);
}

void DirectSums::operator()(const FilterBlock& block, Range range, bool resume) const {
  const int64_t count = range.size(), bytes = 4 * block.filters;
  const std::byte** table = table_at(block.scratch + most_pixels * row_bytes_);
  results_.locate(block.gradient, nullptr, range, table);
  if (bytes < row_bytes_) std::memset(block.scratch, 0, count * row_bytes_);
  for (int64_t i = 0; i < count; ++i) std::memcpy(block.scratch + i * row_bytes_, table[i], bytes);

  taps_.windows.locate(block.input, padding_.data(), range, table);
  for (int64_t tap = 0; tap < (depthwise_ ? 1 : taps_.windows.taps()); ++tap) {
    products_({table + tap * count, 0, count, block.scratch,
               block.sums + tap * taps_.channels * row_bytes_, resume ? 1 : 0});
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
  const int64_t most = ceil_div(tiles_, chunks);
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
  for (int64_t chunk = range.begin; chunk < range.end; ++chunk)
    add_chunk(block, part_of(tiles_, chunks, chunk), magnitudes.data());
  if (is_sound(magnitudes.data())) return;
  clear();
  add_directly(
      block,
      {part_of(tiles_, chunks, range.begin).begin, part_of(tiles_, chunks, range.end - 1).end},
      direct);
}

void WinogradSums::add_chunk(const FilterBlock& block, Range tiles, float* magnitudes) const {
  std::byte* gradient = block.scratch + transformed_gradient_.start;
  std::byte* input = block.scratch + transformed_input_.start;
  std::byte* sums = block.scratch + sums_.start;
  const int64_t count = tiles.size(), sliver_bytes = 4 * kWinogradSliver;
  const std::byte** rows = table_at(block.scratch + tables_start_);
  const std::byte** pixels = rows + count;
  for (int64_t i = 0; i < count; ++i) {
    const Range tile{tiles.begin + i, tiles.begin + i + 1};
    const std::byte** table = pixels + i * points_;
    gradients_.locate(block.gradient, padding_.data(), tile, table);
    transform_gradient_(
        {table, block.filters, gradient + i * row_bytes_, transformed_gradient_.stride});
    inputs_.locate(block.input, padding_.data(), tile, table);
    rows[i] = input + i * sliver_bytes;
  }
  for (int64_t channel = 0; channel < channels_; channel += kWinogradSliver) {
    for (int64_t i = 0; i < count; ++i) {
      transform_input_({pixels + i * points_, kWinogradSliver, input + i * sliver_bytes,
                        transformed_input_.stride, 4 * channel});
    }
    for (int64_t point = 0; point < points_; ++point) {
      products_({rows, point * transformed_input_.stride, count,
                 gradient + point * transformed_gradient_.stride, sums + point * sums_.stride});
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
      direct(block,
             {line + first * tile_[1], line + std::min((first + count) * tile_[1], result_[3])},
             true);
    }
    tile += count;
  }
}

}  // namespace glow::cpu
