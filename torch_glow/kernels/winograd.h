// Winograd's minimal filtering along one axis: `tile` results of a window of 3 from `tile + 2`
// products. The polynomials are evaluated at 0, at pairs of points +p and -p, and at infinity, in
// that order.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

namespace glow {

inline constexpr int64_t kWinogradWindow = 3;
inline constexpr int64_t kWinogradTaps = kWinogradWindow * kWinogradWindow;
// A weight gradient is summed over about this many tiles at a time, for this many input channels.
inline constexpr int64_t kWinogradChunk = 64, kWinogradSliver = 16;
constexpr int64_t winograd_points(int64_t tile) { return tile + kWinogradWindow - 1; }

// F32 weights with none of these bits, such as ones, are meant to give exact sums, which only the
// direct form does.
inline constexpr uint32_t kWinogradLowBits = 0xfffff;

// For the shape of the weights of a Conv that has a tile.
inline bool is_in_winograd_domain(const std::vector<int64_t>& weights) {
  return weights.back() != kWinogradWindow;
}

// Row-major matrices for a tile of 2 or 4: results = output ((filter weights) * (input pixels)).
struct WinogradTransforms {
  using Matrix = std::vector<std::vector<double>>;
  Matrix input, filter, output;
};

WinogradTransforms winograd_transforms(int64_t tile);

// NaNs and rounding errors spread over the results of a tile. One with less than 2^-14 of their
// total magnitude, which should be exactly 0 or lies beside a huge value, would drown in them.
inline bool is_evenly_spread(float least, float total) {
  return std::isfinite(total) && least >= total * 0x1p-14F;
}

}  // namespace glow
