#pragma once

#include "backends/cpu/codegen/body_emitter.h"

namespace glow::cpu {

// `width` runs of `length` elements that lie `step` elements apart in memory. In registers they are
// transposed: `length` vectors, with a lane for each run.
struct Runs {
  llvm::Type* element = nullptr;
  Val memory = nullptr, step = nullptr;
  int length = 0, width = 0;
};

std::vector<Val> load_runs(FunctionBuilder& f, const Runs& runs);
void store_runs(FunctionBuilder& f, const Runs& runs, std::vector<Val> vectors);

// In a loop that is tiled in rows of vectors, some accesses are contiguous down the rows and not
// along the vectors. These move a whole tile at a time, transposed in registers, through a block on
// the stack.
class TransposedBlocks {
 public:
  // Loads the blocks of the tile whose first row `corner` stands at.
  TransposedBlocks(FunctionBuilder& f, BodyEmitter& emitter, BodyEmitter::Point corner, int rows);

  // Runs the body for one row of the tile.
  void emit_row(BodyEmitter::Point& point, Val row);
  // Stores the blocks, after the last row.
  void flush();

 private:
  struct Block {
    Runs runs;
    Val stack = nullptr;
  };

  std::optional<Block> block_for(int32_t slot, const Index& index, DType dtype);
  Val row_of(const Block& block, Val row);

  FunctionBuilder& f_;
  BodyEmitter& emitter_;
  BodyEmitter::Point corner_;
  int rows_, width_;
  std::vector<std::pair<InstrId, Block>> loads_;
  std::vector<std::optional<Block>> stores_;
};

}  // namespace glow::cpu
