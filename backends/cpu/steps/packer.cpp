#include "backends/cpu/steps/packer.h"

#include <cstring>

#include "backends/cpu/steps/tiles.h"

namespace glow::cpu {

Packer::Packer(Jit& jit, const Access& matrix, int64_t depth_axis, int64_t column_axis)
    : depth_stride(byte_stride(matrix, depth_axis)),
      column_stride(byte_stride(matrix, column_axis)),
      columns_(matrix.type.shape[column_axis < 0 ? column_axis + matrix.type.rank() : column_axis]),
      element_bytes_(size_of(matrix.type.dtype)),
      panel_(jit.target.panel(widened_type(matrix.type.dtype))),
      least_transposed_(least_transposed_depth(matrix.type.dtype)) {
  if (depth_stride == element_bytes_) {
    transpose_ = panel_function(jit, matrix.type.dtype);
  } else if (column_stride == element_bytes_) {
    copy_ = panel_rows_function(jit, panel_ * element_bytes_);
  }
}

void Packer::operator()(const std::byte* matrix, int64_t panel, Range depth, std::byte* into,
                        int64_t count) const {
  const int64_t whole = copy_ ? std::min(count, columns_ / panel_ - panel) : 0;
  const std::byte* first = matrix + panel * panel_ * column_stride + depth.begin * depth_stride;
  if (whole > 0) copy_({first, depth_stride, depth.size(), whole, into});
  for (int64_t i = whole; i < count; ++i) {
    const std::byte* from = first + i * panel_ * column_stride;
    const int64_t columns = std::min(panel_, columns_ - (panel + i) * panel_);
    std::byte* place = into + i * depth.size() * panel_ * element_bytes_;
    if (transpose_ && depth.size() >= least_transposed_) {
      transpose_({from, column_stride, columns, depth.size(), place});
    } else if (copy_ && depth_stride == columns_ * element_bytes_) {
      // A row is filled up from the rows after it, while there are enough.
      const int64_t filled =
          std::max<int64_t>(0, depth.size() - ceil_div(panel_ - columns, columns_));
      if (filled > 0) copy_({from, depth_stride, filled, 1, place});
      copy_plainly(from + filled * depth_stride, columns, depth.size() - filled,
                   place + filled * panel_ * element_bytes_);
    } else {
      copy_plainly(from, columns, depth.size(), place);
    }
  }
}

Region Packer::source(const std::byte* matrix, Range panels, Range depth) const {
  const int64_t first = panels.begin * panel_;
  const int64_t columns = std::min(columns_, panels.end * panel_) - first;
  const std::byte* start = matrix + first * column_stride + depth.begin * depth_stride;
  if (transpose_) return {start, columns, depth.size() * element_bytes_, column_stride};
  return {start, depth.size(), columns * element_bytes_, depth_stride};
}

void Packer::copy_plainly(const std::byte* source, int64_t columns, int64_t depth,
                          std::byte* into) const {
  const int64_t row_bytes = panel_ * element_bytes_;
  const int64_t run = column_stride == element_bytes_ ? columns : 1;
  if (columns < panel_) std::memset(into, 0, depth * row_bytes);
  for (int64_t column = 0; column < columns; column += run) {
    for (int64_t k = 0; k < depth; ++k) {
      std::memcpy(into + k * row_bytes + column * element_bytes_,
                  source + k * depth_stride + column * column_stride, run * element_bytes_);
    }
  }
}

}  // namespace glow::cpu
