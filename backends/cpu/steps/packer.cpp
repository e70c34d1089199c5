#include "backends/cpu/steps/packer.h"

#include <cstring>

#include "backends/cpu/steps/tiles.h"

namespace glow::cpu {
namespace {

// Every row of a panel is a multiple of this.
constexpr int64_t kPieceBytes = 16;

}  // namespace

Packer::Packer(Jit& jit, const Access& matrix, int64_t depth_axis, int64_t column_axis)
    : depth_stride(byte_stride(matrix, depth_axis)),
      column_stride(byte_stride(matrix, column_axis)),
      columns_(matrix.type.shape[column_axis < 0 ? column_axis + matrix.type.rank() : column_axis]),
      element_bytes_(size_of(matrix.type.dtype)),
      panel_(jit.target.panel(widened_type(matrix.type.dtype))),
      least_transposed_(least_transposed_depth(matrix.type.dtype)) {
  if (depth_stride == element_bytes_) transpose_ = panel_function(jit, matrix.type.dtype);
}

void Packer::operator()(const std::byte* matrix, int64_t panel, Range depth,
                        std::byte* into) const {
  const std::byte* source = matrix + panel * panel_ * column_stride + depth.begin * depth_stride;
  const int64_t columns = std::min(panel_, columns_ - panel * panel_);
  if (transpose_ && depth.size() >= least_transposed_)
    return transpose_({source, column_stride, columns, depth.size(), into});

  const int64_t row_bytes = panel_ * element_bytes_, step = depth_stride;
  if (columns < panel_) std::memset(into, 0, depth.size() * row_bytes);
  const int64_t run =
      column_stride == element_bytes_ ? columns * element_bytes_ / kPieceBytes * kPieceBytes : 0;
  for (int64_t k = 0; k < depth.size(); ++k) {
#pragma GCC unroll 4
    for (int64_t done = 0; done < run; done += kPieceBytes)
      std::memcpy(into + k * row_bytes + done, source + k * step + done, kPieceBytes);
  }
  for (int64_t column = run / element_bytes_; column < columns; ++column) {
    for (int64_t k = 0; k < depth.size(); ++k) {
      std::memcpy(into + k * row_bytes + column * element_bytes_,
                  source + k * step + column * column_stride, element_bytes_);
    }
  }
}

}  // namespace glow::cpu
