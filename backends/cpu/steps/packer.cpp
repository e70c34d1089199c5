#include "backends/cpu/steps/packer.h"

#include <cstring>

#include "backends/cpu/steps/tiles.h"

namespace glow::cpu {

namespace {

int64_t extent_of(const Access& matrix, int64_t axis) {
  return matrix.type.shape[axis < 0 ? axis + matrix.type.rank() : axis];
}

}  // namespace

Packer::Packer(Jit& jit, const Access& matrix, int64_t depth_axis, int64_t column_axis,
               bool bf16_pairs)
    : depth_stride(byte_stride(matrix, depth_axis) * (bf16_pairs ? 2 : 1)),
      column_stride(byte_stride(matrix, column_axis)),
      dtype_(bf16_pairs ? DType::F32 : matrix.type.dtype),
      columns_(extent_of(matrix, column_axis)),
      element_bytes_(size_of(dtype_)),
      panel_(jit.target.panel(widened_type(dtype_))),
      whole_depth_(extent_of(matrix, depth_axis) / (bf16_pairs ? 2 : 1)) {
  if (depth_stride == element_bytes_) {
    const int64_t lanes = jit.target.lanes(dtype_);
    const bool squares = jit.target.vector_bytes == 64 && !is_half(dtype_) && whole_depth_ >= lanes;
    least_transposed_ = squares ? lanes : least_transposed_depth(dtype_);
    transpose_ = panel_function(jit, dtype_, squares);
  } else if (bf16_pairs) {
    zip_ = panel_pairs_function(jit);
  } else if (column_stride == element_bytes_) {
    copy_ = panel_rows_function(jit, panel_ * element_bytes_);
  }
}

void Packer::operator()(const std::byte* matrix, int64_t panel, Range depth, std::byte* into,
                        int64_t count) const {
  const std::byte* first = matrix + panel * panel_ * column_stride + depth.begin * depth_stride;
  const int64_t full = std::min(depth.end, whole_depth_) - depth.begin;
  if (zip_) {
    return zip_({first, depth_stride / 2, depth.size() + full,
                 std::min(count * panel_, columns_ - panel * panel_), into});
  }
  const int64_t whole = copy_ ? std::min(count, columns_ / panel_ - panel) : 0;
  if (whole > 0) copy_({first, depth_stride, depth.size(), whole, into});
  for (int64_t i = whole; i < count; ++i) {
    const std::byte* from = first + i * panel_ * column_stride;
    const int64_t columns = std::min(panel_, columns_ - (panel + i) * panel_);
    std::byte* place = into + i * depth.size() * panel_ * element_bytes_;
    if (transpose_ && full >= least_transposed_) {
      transpose_({from, column_stride, columns, full, place});
    } else if (copy_ && depth_stride == columns_ * element_bytes_) {
      // A row is filled up from the rows after it, while there are enough.
      const int64_t filled =
          std::max<int64_t>(0, depth.size() - ceil_div(panel_ - columns, columns_));
      if (filled > 0) copy_({from, depth_stride, filled, 1, place});
      copy_plainly(from + filled * depth_stride, columns, depth.size() - filled,
                   place + filled * panel_ * element_bytes_);
    } else {
      copy_plainly(from, columns, full, place);
    }
    if (full < depth.size())
      copy_last_halves(from + full * depth_stride, columns, place + full * panel_ * element_bytes_);
  }
}

Region Packer::source(const std::byte* matrix, Range panels, Range depth) const {
  const int64_t first = panels.begin * panel_;
  const int64_t columns = std::min(columns_, panels.end * panel_) - first;
  const std::byte* start = matrix + first * column_stride + depth.begin * depth_stride;
  if (transpose_) return {start, columns, depth.size() * element_bytes_, column_stride};
  if (zip_) return {start, 2 * depth.size(), columns * column_stride, depth_stride / 2};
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

void Packer::copy_last_halves(const std::byte* source, int64_t columns, std::byte* into) const {
  std::memset(into, 0, panel_ * element_bytes_);
  for (int64_t column = 0; column < columns; ++column)
    std::memcpy(into + column * element_bytes_, source + column * column_stride,
                size_of(DType::BF16));
}

}  // namespace glow::cpu
