#pragma once

#include "backends/cpu/codegen/body_emitter.h"

namespace glow::cpu {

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
    llvm::Type* element = nullptr;
    Val memory = nullptr, step = nullptr, stack = nullptr;
  };

  std::optional<Block> block_for(int32_t slot, const Index& index, DType dtype);
  std::vector<Val> load_rows(const Block& block);
  bool is_one_run(const Block& block) const;
  Val row_of(const Block& block, Val row);

  FunctionBuilder& f_;
  BodyEmitter& emitter_;
  BodyEmitter::Point corner_;
  int rows_, width_;
  std::vector<std::pair<InstrId, Block>> loads_;
  std::vector<std::optional<Block>> stores_;
};

}  // namespace glow::cpu
