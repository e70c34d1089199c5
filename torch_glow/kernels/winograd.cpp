#include "torch_glow/kernels/winograd.h"

#include <cmath>

namespace glow {
namespace {

// The coefficients, lowest power first, of the product of x - root over all roots but one.
std::vector<double> polynomial_without(const std::vector<double>& roots, size_t left_out) {
  std::vector<double> coefficients(roots.size() + 1);
  coefficients[0] = 1;
  for (size_t i = 0; i < roots.size(); ++i) {
    if (i == left_out) continue;
    for (size_t power = roots.size(); power > 0; --power) {
      coefficients[power] = coefficients[power - 1] - roots[i] * coefficients[power];
    }
    coefficients[0] *= -roots[i];
  }
  return coefficients;
}

}  // namespace

WinogradTransforms winograd_transforms(int64_t tile) {
  // Pairs whose product is near 1 keep the matrices' entries, and so the rounding errors, small.
  const std::vector<double> points =
      tile == 2 ? std::vector<double>{0, 1, -1} : std::vector<double>{0, 0.625, -0.625, 1.5, -1.5};
  WinogradTransforms transforms{{}, {}, WinogradTransforms::Matrix(tile)};
  for (size_t j = 0; j < points.size(); ++j) {
    transforms.input.push_back(polynomial_without(points, j));
    double scale = 1;
    for (double other : points) scale *= other == points[j] ? 1 : points[j] - other;
    transforms.filter.push_back({1 / scale, points[j] / scale, points[j] * points[j] / scale});
    for (int64_t i = 0; i < tile; ++i) transforms.output[i].push_back(std::pow(points[j], i));
  }
  transforms.input.push_back(polynomial_without(points, points.size()));
  transforms.filter.push_back({0, 0, 1});
  for (int64_t i = 0; i < tile; ++i) transforms.output[i].push_back(i == tile - 1 ? 1 : 0);
  return transforms;
}

}  // namespace glow
