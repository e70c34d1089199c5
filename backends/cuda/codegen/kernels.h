// The kernel generators. Each gives a kernel's text with its grid.
#pragma once

#include <optional>
#include <span>

#include "backends/cuda/codegen/source.h"
#include "backends/cuda/codegen/tiling.h"
#include "torch_glow/kernels/schedule.h"

namespace glow::cuda {

struct Target {
  std::span<const Place> slots;
  int multiprocessors = 0;
};

// A body without inner loops. With `combine`, its stores are atomic folds of 4 or 8 bytes.
Source pointwise_kernel(Body body, const Target& target,
                        std::optional<ScalarOp> combine = std::nullopt);

// Stops the device, as eager's kernels do at a bad index, unless the Bool in each slot is true.
Source assertion_kernel(const Target& target);

// A body with inner loops.
Source reduction_kernel(Body body, const Target& target);

// An operand that a kernel reads by batch, row and depth: a body with those three outer loops,
// whose last instruction is the element. It is 0 at the depths that pad the operand.
using Reader = Body;

// Writes the function `name(batch, row, depth)`, which gives a Pack of `width` elements from a
// depth that is a multiple of `width`.
void write_reader(Source& source, const Target& target, std::string_view name, const Reader& reader,
                  int64_t width);

// Writes the function `name(batch, row, depth, visit)`, which calls `visit(address, is_there,
// lane)` for each of those elements, or only for the first if the constant `name_in_vectors` is
// true.
void write_locator(Source& source, const Target& target, std::string_view name,
                   const Reader& reader, int64_t width);

// Writes the function `finish(row, column)`. It loads what an epilogue reads, and gives a function
// that runs the rest of it on a Pack of `width` sums.
void write_epilogue(Source& source, const Target& target, const Body& epilogue, int64_t width);

struct TiledProduct {
  ProductForm form;
  Tiling tiling;
  // Both are padded to whole stages. The right one's rows are the result's columns. If it lies by
  // depth they are the depths, and it is padded to whole tiles too.
  Reader left, right;
  Body epilogue;
  // Batches lie side by side among the epilogue's columns, as a convolution's groups do, and not
  // one below another.
  bool batches_in_columns = false;
  bool rereads_left = false;    // Its rows overlap, as a convolution's windows do.
  bool right_is_given = false;  // No step writes it.
};
Source tile_kernel(const TiledProduct& product, const Target& target);

// Its sums are F32. Its readers are padded to multiples of `kAttentionPadding`.
struct FusedAttention {
  op::Attention op;
  int64_t batches = 1, queries = 1, keys = 1, key_width = 1, value_width = 1;
  Reader query, key, value;
  std::optional<Reader> mask;
  Body epilogue;
};
inline constexpr int64_t kAttentionPadding = 64;
Source attention_kernel(const FusedAttention& attention, const Target& target);

// The lines of a tensor along one axis. A reader's batch is the line, and its depth the position.
struct Lines {
  int64_t count = 1, length = 1;
  Reader elements;
};

// A scan in `segments` parts a line. Slot `totals` has an accumulator for each; a first launch
// without `result` fills it, if there are several. `result` is an epilogue over lines and
// positions.
Source scan_kernel(const Lines& lines, ScalarOp combine, int64_t segments, int32_t totals,
                   const Body* result, const Target& target);
DType scan_accumulator(DType dtype);

// Stable sorts of I64 positions, [lines, length]. The first kernel sorts runs of `kSortedRun` into
// slot `to`, and the second merges neighbouring runs of `run` from slot `from`.
inline constexpr int64_t kSortedRun = 256;
Source sort_runs_kernel(const Lines& lines, bool descending, int32_t to, const Target& target);
Source merge_runs_kernel(const Lines& lines, bool descending, int64_t run, int32_t from, int32_t to,
                         const Target& target);

}  // namespace glow::cuda
