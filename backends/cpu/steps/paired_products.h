// Decides where paired products (codegen/paired_functions.cpp) are as accurate as plain ones, and
// does the rest the plain way. A row's result depends on that row and on the weights alone.
//
// A paired sum's error goes with the lengths of its row and its column, where a plain one's goes
// with the terms that it adds. The two are alike if neither a few large elements make up the row
// nor the column has many tiny ones.
#pragma once

#include "backends/cpu/steps/tiles.h"

namespace glow::cpu {

// Memory to prefetch, as large as a block of a panel.
struct Ahead {
  const std::byte* start = nullptr;
  int64_t stride = 0;  // Of its cache lines, or 0 if it is one run.
};

class PairedProducts {
 public:
  static constexpr int64_t kMostRows = 288;

  // One block of the depth. `operands` is the plain tile that starts at the first row; its table
  // has a tile's worth of entries to spare, and its sums a row.
  struct Block {
    TileArguments operands;
    int64_t rows = 0;
    float mean_square = 0;  // What rows are scaled to.
    std::byte* scratch = nullptr;

    int64_t depth() const { return operands.blocks * operands.depth; }
  };

  // Weights that are narrower than F32 are copied to `widened`, a block at a time.
  PairedProducts(Jit& jit, DType weights, int64_t rows);

  int64_t scratch_bytes(int64_t rows, int64_t depth) const;
  // The mean square of a typical column of a panel, or 0 if that is unfit for scaling rows to.
  float mean_square(const std::byte* panel, int64_t depth, std::byte* widened) const;
  // Takes a tile of rows into the scratch memory. Called for all rows in order.
  void add_rows(const Block& block, int64_t first) const;
  // Whether the panel's columns, and most of the rows that were added, are fit for pairing.
  bool suits(const Block& block, std::byte* widened) const;
  // Returns false, having done nothing, if the panel's columns are not fit for it.
  bool multiply(const Block& block, std::byte* widened, Ahead ahead) const;

  const int tile_rows;

 private:
  struct Sorted;
  struct Table;

  int64_t tile_bytes(int64_t depth) const;
  void gather(const TileArguments& from, std::span<const uint16_t> rows, Table& table) const;
  bool has_fit_columns(const Block& block, std::byte* widened, PairedColumns& columns) const;
  void pack_tile(const Block& block, const Sorted& sorted, int64_t tile) const;
  void multiply_plainly(const Block& block, std::span<const uint16_t> rows) const;

  int64_t panel_, most_prefetch_;
  DType weights_;
  Function<PairedRowsArguments> measure_rows_, scale_rows_;
  Function<PairedColumnsArguments> measure_columns_;
  Function<PairedArguments> paired_;
  TileProduct plain_;
};

}  // namespace glow::cpu
