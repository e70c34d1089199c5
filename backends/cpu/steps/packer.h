#pragma once

#include "backends/cpu/steps/prefetcher.h"
#include "backends/cpu/steps/step.h"

namespace glow::cpu {

// Copies parts of a matrix that is read in place into panels, for tiles to multiply with.
class Packer {
 public:
  // The axes count from the end if they are negative.
  Packer(Jit& jit, const Access& matrix, int64_t depth_axis, int64_t column_axis);

  // What lies beyond the matrix's last column is filled with zeros or with others of its elements.
  // Several panels follow each other.
  void operator()(const std::byte* matrix, int64_t panel, Range depth, std::byte* into,
                  int64_t count = 1) const;
  // The memory that it reads.
  Region source(const std::byte* matrix, Range panels, Range depth) const;

  const int64_t depth_stride, column_stride;  // In bytes.

 private:
  void copy_plainly(const std::byte* source, int64_t columns, int64_t depth, std::byte* into) const;

  int64_t columns_, element_bytes_, panel_, least_transposed_;
  Function<PanelArguments> transpose_;
  Function<PanelRowsArguments> copy_;
};

}  // namespace glow::cpu
