// Winograd's minimal filtering along one axis: `tile` results of a window of 3 from `tile + 2`
// products. The polynomials are evaluated at 0, at pairs of points +p and -p, and at infinity, in
// that order.
#pragma once

#include <cstdint>
#include <vector>

namespace glow {

inline constexpr int64_t kWinogradWindow = 3;
constexpr int64_t winograd_points(int64_t tile) { return tile + kWinogradWindow - 1; }

// Row-major matrices for a tile of 2 or 4: results = output ((filter weights) * (input pixels)).
struct WinogradTransforms {
  using Matrix = std::vector<std::vector<double>>;
  Matrix input, filter, output;
};

WinogradTransforms winograd_transforms(int64_t tile);

}  // namespace glow
