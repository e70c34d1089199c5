// The parts that matmul, convolution, attention and recurrence are put together from.
#pragma once

#include <array>
#include <span>

#include "backends/cpu/steps/step.h"

namespace glow::cpu {

// Six rows by two vectors fill 16 registers, and their pointers leave enough of the integer ones.
inline constexpr int kTileRows = 6;

// Rows cut into tiles whose heights differ by at most one.
class RowTiles {
 public:
  explicit RowTiles(int64_t rows)
      : rows(rows),
        count_(ceil_div(rows, kTileRows)),
        least_(rows / count_),
        taller_(rows % count_) {}

  int64_t count() const { return count_; }
  int64_t height(int64_t i) const { return least_ + (i < taller_ ? 1 : 0); }
  // How many tiles from `i` on have its height.
  int64_t alike(int64_t i) const { return (i < taller_ ? taller_ : count_) - i; }
  Range operator[](int64_t i) const {
    const int64_t begin = i * least_ + std::min(i, taller_);
    return {begin, begin + height(i)};
  }

  const int64_t rows;

 private:
  int64_t count_, least_, taller_;
};

// The tiles and the panels of a worker in a grid. The grid is the one in which a worker pays least:
// for its products, for fetching its panels once per `chunk` tiles, and `row_price` for each of its
// rows, where 2 is what a row times a panel costs, in `depth` cycles. Results that are
// split by columns have to move to the worker that wants their rows next.
std::pair<Range, Range> grid_share(const Worker& worker, int64_t tiles, int64_t panels,
                                   int64_t chunk, int64_t row_price, int64_t depth);

// For reading a row that another core may have written. With 1, DLRM is 10% slower on Zen 3.
inline constexpr int64_t kRowPrice = 3;

// The step with which this many tiles prefetch a block as large as the one that they multiply.
constexpr int64_t prefetch_step(int64_t panel_row_bytes, int64_t tiles) {
  return std::min(most_prefetch_step(panel_row_bytes), ceil_div(2 * panel_row_bytes, tiles));
}

// Multiplies one tile of rows with any number of columns.
class TileProduct {
 public:
  TileProduct() = default;
  // `columns` are the most that a call has. With `quarters`, as in TileSpec, only those are
  // multiplied of a last panel that is not full.
  TileProduct(Jit& jit, DType weights, int64_t rows, int64_t columns, int quarters = 0,
              TileForm form = {}, const std::optional<BodySpec>& epilogue = std::nullopt);

  // Sets `tiles`, and moves `b`, `sums` and `column` on.
  void operator()(TileArguments& arguments, int64_t columns) const;
  explicit operator bool() const { return single_ || last_; }

 private:
  Function<TileArguments> single_, several_, last_;
  int64_t together_ = 1, panel_ = 0, panel_bytes_ = 0;
};

// A TileProduct for each height that the tiles have.
class TileProducts {
 public:
  TileProducts(Jit& jit, DType weights, RowTiles tiles, int64_t columns, TileForm form = {});
  const TileProduct& operator[](int64_t rows) const { return by_rows_[rows - 1]; }

  const int quarters;

 private:
  std::array<TileProduct, kTileRows> by_rows_;
};

// A body of two outer loops, run on rectangles whose columns start and end at the edge of a panel
// or at the end of the row.
class Epilogue {
 public:
  Epilogue(const StepContext& context, const Body& body, DType sums, int64_t columns);

  void operator()(std::byte* const* slots, Range rows, Range columns, const std::byte* sums,
                  int64_t stride) const {
    function_(
        {bindings(slots), rows.begin, rows.size(), columns.begin, columns.size(), sums, stride});
  }
  Bindings bindings(std::byte* const* slots) const { return {slots, bound_.parameters.data()}; }
  const BodySpec& spec() const { return bound_.spec; }

 private:
  StepContext::Bound bound_;
  Function<RectangleArguments> function_;
};

// Takes tiles through the last block of their depth, and through the epilogue.
class TileFinisher {
 public:
  // `depth` is that of all blocks.
  TileFinisher(const StepContext& context, const Body& body, DType weights, RowTiles tiles,
               int64_t columns, int64_t depth, TileForm form = {});

  // The arguments have their `bindings` and their `row`.
  void operator()(TileArguments& arguments, int64_t rows, Range columns) const;
  Bindings bindings(std::byte* const* slots) const { return epilogue_.bindings(slots); }

  const TileProducts products;  // For the earlier blocks.

 private:
  Epilogue epilogue_;
  std::array<TileProduct, kTileRows> fused_;
  int64_t panel_;
  int64_t fused_columns_;  // Those that fill their vectors.
};

// Tiles broadcast their rows from memory, so rows of another type than they multiply are first
// converted, a few at a time.
class RowConverter {
 public:
  RowConverter(Jit& jit, DType from, DType to, int64_t depth);
  // Widens a half type.
  RowConverter(Jit& jit, DType from, int64_t depth)
      : RowConverter(jit, from, compute_type(from), depth) {}

  // Points the table's entries at their converted copies. Does nothing if the types are the same.
  void operator()(std::span<const std::byte*> table, std::byte* scratch) const;
  int64_t scratch_per_row() const { return row_bytes_; }

 private:
  Function<LoopArguments> function_;
  std::vector<int64_t> parameters_;
  int64_t steps_ = 0, row_bytes_ = 0;
};

// Byte offsets into an operand, by the row-major position within the batch axes.
class BatchOffsets {
 public:
  BatchOffsets() = default;
  // For the matrices of an operand read in place.
  BatchOffsets(const Shape& batch, const Access& operand);
  // For packed matrices of this many bytes each.
  BatchOffsets(const Shape& batch, const Access& operand, int64_t matrix_bytes);

  int64_t operator[](int64_t position) const;

 private:
  Shape batch_;
  Strides strides_;
};

// All but the last two axes.
Shape batch_shape(const Shape& shape);
// In bytes, for an operand that is read in place; a negative axis counts from the end.
int64_t byte_stride(const Access& operand, int64_t axis);
int64_t product_cycles(const Target& target, DType dtype, int64_t rows, int64_t columns,
                       int64_t depth);

}  // namespace glow::cpu
