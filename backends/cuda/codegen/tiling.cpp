#include "backends/cuda/codegen/tiling.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace glow::cuda {
namespace {

// One instruction of the tensor cores takes so many bytes of each row.
constexpr int64_t kStepBytes = 32;
// Every GPU gives a block this much, and the larger ones have room for a block of the next kernel.
constexpr int64_t kMostSharedBytes = 99 << 10;
constexpr int64_t kMostWarps = 8, kLongestRing = 12;

// In cycles, less what all tilings have in common. The factors are a least-squares fit to the
// times of some hundreds of tilings inside the benchmark's models, on an H100.
double estimate(const ProductForm& form, const Tiling& t, int multiprocessors) {
  const auto real = [](int64_t x) { return static_cast<double>(x); };
  const double size = real(size_of(form.dtype)), blocks = real(t.blocks(form.extents));
  const double stages = real(ceil_div(ceil_div(form.extents.depth, t.stage_depth), t.cluster));
  const double depth = stages * real(t.stage_depth), area = real(t.rows * t.columns);
  // Large clusters do not divide the groups that multiprocessors come in.
  const double waves = std::ceil(blocks / multiprocessors * (t.cluster >= 4 ? 1.1 : 1));
  const double idle = std::sqrt(std::max(1.0, 8 / (real(t.warps()) * std::min(waves, 2.0))));
  const double bytes = real(t.rows + t.columns) * size * depth;
  const double fragments = (area / real(t.warp_rows) + area / real(t.warp_columns)) * depth;
  const bool is_split = form.arithmetic == Arithmetic::Split;
  const double rate = form.arithmetic == Arithmetic::Plain ? 0.008
                      : is_split                           ? 0.003
                                                           : 0.0004 * size;
  const double multiply = area * depth * rate + fragments * (is_split ? 0.07 : 0.003 * size);
  const double finish = area / real(t.cluster) * 0.34;
  const double join = area * real(t.depth_warps) * (t.cluster > 1 ? 0.1 : 0.024);
  return waves * ((multiply + finish + bytes * 0.001) * idle + join + 15) +
         bytes * blocks / multiprocessors * 0.023 + stages * (110 + 160 / real(t.ring)) +
         (t.cluster > 1 ? 1500 + 70 * real(t.cluster) : 0);
}

// Gives it the longest ring that fits, and says whether it is usable.
bool complete(const ProductForm& form, Tiling& t) {
  const int64_t size = size_of(form.dtype), stages = ceil_div(form.extents.depth, t.stage_depth);
  const int64_t own = ceil_div(stages, t.cluster);
  t.ring = std::min({own, kMostSharedBytes / (t.stage_size(form) * size), kLongestRing});
  // So many sums fit in a warp's registers.
  const int64_t most_sums = form.arithmetic == Arithmetic::Tensor ? 2048 : size == 8 ? 512 : 1536;
  return t.rows % t.warp_rows == 0 && t.columns % t.warp_columns == 0 && t.warps() <= kMostWarps &&
         t.warp_rows * t.warp_columns <= most_sums && t.cluster <= stages &&
         t.depth_warps * kStepBytes <= t.stage_depth * size &&
         t.ring >= std::min<int64_t>(own, 2) && t.shared_bytes(form) <= kMostSharedBytes;
}

}  // namespace

int64_t Tiling::blocks(const Extents& extents) const {
  return extents.batches * ceil_div(extents.rows, rows) * ceil_div(extents.columns, columns) *
         cluster;
}

int64_t Tiling::stage_size(const ProductForm& form) const {
  const int64_t pitch = stage_depth + kVectorBytes / size_of(form.dtype);
  return rows * pitch +
         (form.right_by_depth ? stage_depth * (columns + kColumnPadding) : columns * pitch);
}

int64_t Tiling::shared_bytes(const ProductForm& form) const {
  return std::max(
      ring * stage_size(form) * size_of(form.dtype),
      depth_warps * rows * (columns + kColumnPadding) * size_of(compute_type(form.dtype)));
}

Tiling choose_tiling(const ProductForm& form, int multiprocessors, bool has_clusters) {
  const int64_t size = size_of(form.dtype);
  std::vector<Tiling> candidates(1);
  const auto vary = [&](int64_t Tiling::* member, std::initializer_list<int64_t> values) {
    for (Tiling candidate : std::exchange(candidates, {})) {
      for (const int64_t value : values) {
        candidate.*member = value;
        if (candidate.warp_rows <= candidate.rows && candidate.warp_columns <= candidate.columns &&
            candidate.warps() <= (member == &Tiling::depth_warps ? kMostWarps : INT64_MAX))
          candidates.push_back(candidate);
      }
    }
  };
  vary(&Tiling::rows, {16, 32, 64, 128});
  vary(&Tiling::columns, {16, 32, 48, 64, 96, 128});
  vary(&Tiling::warp_rows, {16, 32, 64});
  vary(&Tiling::warp_columns, {16, 32, 48});
  vary(&Tiling::depth_warps, {1, 2, 4, 8});
  vary(&Tiling::stage_depth, {32 / size, 64 / size, 128 / size, 256 / size});
  if (has_clusters) vary(&Tiling::cluster, {1, 2, 4, 8});

  std::optional<std::pair<double, Tiling>> best;
  for (Tiling& candidate : candidates) {
    if (!complete(form, candidate)) continue;
    const double cycles = estimate(form, candidate, multiprocessors);
    if (!best || cycles < best->first) best = {cycles, candidate};
  }
  ensure(best.has_value(), "no tiling suits a product");
  return best->second;
}

}  // namespace glow::cuda
