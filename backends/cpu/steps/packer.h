#pragma once

#include "backends/cpu/steps/prefetcher.h"
#include "backends/cpu/steps/step.h"

namespace glow::cpu {

// Copies parts of a matrix that is read in place into panels, for tiles to multiply with.
class Packer {
 public:
  // The axes count from the end if they are negative. With `bf16_pairs`, depths count pairs.
  Packer(Jit& jit, const Access& matrix, int64_t depth_axis, int64_t column_axis,
         bool bf16_pairs = false);

  // What lies beyond the matrix's last column is filled with zeros or with others of its elements.
  // Several panels follow each other.
  void operator()(const std::byte* matrix, int64_t panel, Range depth, std::byte* into,
                  int64_t count = 1) const;
  // The memory that it reads.
  Region source(const std::byte* matrix, Range panels, Range depth) const;
  // Whether the elements of each column lie side by side. If not, those of each row do.
  bool has_whole_columns() const { return static_cast<bool>(transpose_); }

  const int64_t depth_stride, column_stride;  // In bytes.

 private:
  void copy_plainly(const std::byte* source, int64_t columns, int64_t depth, std::byte* into) const;

  void copy_last_halves(const std::byte* source, int64_t columns, std::byte* into) const;

  DType dtype_;
  int64_t columns_, element_bytes_, panel_;
  int64_t whole_depth_;  // Without a last pair that has only one number.
  int64_t least_transposed_ = 0;
  Function<PanelArguments> transpose_;
  Function<PanelRowsArguments> copy_;
  Function<PanelPairsArguments> zip_;
};

}  // namespace glow::cpu
