// The parts that matmul, convolution, attention and recurrence are put together from.
#pragma once

#include <array>

#include "backends/cpu/steps/step.h"

namespace glow::cpu {

// Six rows by two vectors fill 16 registers, and their pointers leave enough of the integer ones.
inline constexpr int kTileRows = 6;

// Rows cut into tiles whose heights differ by at most one.
struct RowTiles {
  int64_t rows = 0;

  int64_t count() const { return ceil_div(rows, kTileRows); }
  Range operator[](int64_t i) const { return part_of(rows, count(), i); }
};

// Multiplies one tile of rows with any number of panels.
class TileProduct {
 public:
  TileProduct() = default;
  TileProduct(Jit& jit, DType weights, int64_t rows,
              const std::optional<BodySpec>& epilogue = std::nullopt);

  // Sets `tiles`, and may move `b`, `sums` and `column` on.
  void operator()(TileArguments& arguments, int64_t panels) const {
    if (together_ > 1) return in_two_parts(arguments, panels);
    arguments.tiles = panels;
    single_(arguments);
  }
  explicit operator bool() const { return static_cast<bool>(single_); }

 private:
  void in_two_parts(TileArguments& arguments, int64_t panels) const;

  Function<TileArguments> single_, several_;
  int64_t together_ = 1, panel_ = 0, panel_bytes_ = 0;
};

// A TileProduct for each height that the tiles have.
class TileProducts {
 public:
  TileProducts(Jit& jit, DType weights, RowTiles tiles);
  const TileProduct& operator[](int64_t rows) const { return by_rows_[rows - 1]; }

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
