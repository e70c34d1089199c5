#include "backends/cpu/codegen/transposed_blocks.h"

#include <llvm/Analysis/VectorUtils.h>

#include <bit>

namespace glow::cpu {
namespace {

using Values = std::vector<Val>;

// LLVM finds good shuffles for interleaving up to this many vectors.
constexpr int kFewRows = 4;

// The vectors of `length` elements, side by side, cut into runs of `run` after being transposed.
Values transposed(FunctionBuilder& f, Values vectors, int length, int run) {
  const auto count = static_cast<int>(vectors.size());
  const bool by_stages =
      count > kFewRows && length >= kFewRows && std::has_single_bit(vectors.size());
  // Zipping the first half of the vectors with the second, log2(count) times, transposes them.
  for (int done = 1; by_stages && done < count; done *= 2) {
    Values zipped;
    for (int i = 0; i < count / 2; ++i) {
      const Val both = f.ir.CreateShuffleVector(vectors[i], vectors[i + count / 2],
                                                llvm::createInterleaveMask(length, 2));
      zipped.insert(zipped.end(), {f.lanes(both, 0, length), f.lanes(both, length, length)});
    }
    vectors = std::move(zipped);
  }
  Val all = llvm::concatenateVectors(f.ir, vectors);
  if (!by_stages) all = f.ir.CreateShuffleVector(all, llvm::createInterleaveMask(length, count));
  Values runs;
  for (int first = 0; first < count * length; first += run)
    runs.push_back(f.lanes(all, first, run));
  return runs;
}

bool are_joined(FunctionBuilder& f, const Runs& runs) { return runs.step == f.number(runs.length); }

Val start_of(FunctionBuilder& f, const Runs& runs, int64_t run) {
  return f.ir.CreateGEP(runs.element, runs.memory, f.mul(runs.step, f.number(run)));
}

}  // namespace

Values load_runs(FunctionBuilder& f, const Runs& runs) {
  const int length = runs.length, width = runs.width;
  Values vectors;
  if (are_joined(f, runs) && (length <= kFewRows || !std::has_single_bit<unsigned>(length))) {
    const Val all = f.read(llvm::FixedVectorType::get(runs.element, length * width), runs.memory);
    for (int i = 0; i < length; ++i)
      vectors.push_back(f.ir.CreateShuffleVector(all, llvm::createStrideMask(i, length, width)));
    return vectors;
  }
  for (int run = 0; run < width; ++run) {
    vectors.push_back(
        f.read(llvm::FixedVectorType::get(runs.element, length), start_of(f, runs, run)));
  }
  return transposed(f, vectors, length, width);
}

void store_runs(FunctionBuilder& f, const Runs& runs, Values vectors) {
  const int length = are_joined(f, runs) ? runs.length * runs.width : runs.length;
  for (int64_t run = 0; Val elements : transposed(f, std::move(vectors), runs.width, length))
    f.store(elements, start_of(f, runs, run++));
}

TransposedBlocks::TransposedBlocks(FunctionBuilder& f, BodyEmitter& emitter,
                                   BodyEmitter::Point corner, int rows)
    : f_(f), emitter_(emitter), corner_(std::move(corner)), rows_(rows), width_(corner_.width) {
  const Body& body = emitter.body;
  for (InstrId id = 0; id < body.size(); ++id) {
    if (body[id].kind != Instr::Kind::Load || body[id].operands[0] != kNoInstr) continue;
    const std::optional<Block> block = block_for(body[id].slot, body[id].index, body[id].dtype);
    if (!block) continue;
    loads_.emplace_back(id, *block);
    for (int64_t row = 0; Val vector : load_runs(f, block->runs))
      f.store(vector, row_of(*block, f.number(row++)));
  }
  for (const Store& store : body.stores)
    stores_.push_back(block_for(store.slot, store.index, body[store.value].dtype));
}

std::optional<TransposedBlocks::Block> TransposedBlocks::block_for(int32_t slot, const Index& index,
                                                                   DType dtype) {
  const Body& body = emitter_.body;
  const int64_t step = index.coefficient(body.outer.back().variable);
  if (!is_affine(body, index) || step <= 1 ||
      index.coefficient(body.outer.end()[-2].variable) != 1 || dtype == DType::Bool || width_ == 1)
    return std::nullopt;
  return Block{{f_.type(dtype), emitter_.pointer(corner_, slot, index, dtype),
                emitter_.number(step), rows_, width_},
               f_.stack_memory(f_.vector(dtype, width_), rows_)};
}

Val TransposedBlocks::row_of(const Block& block, Val row) {
  return f_.ir.CreateGEP(llvm::FixedVectorType::get(block.runs.element, width_), block.stack, row);
}

void TransposedBlocks::emit_row(BodyEmitter::Point& point, Val row) {
  for (const auto& [id, block] : loads_)
    point.values[id] =
        f_.load(llvm::FixedVectorType::get(block.runs.element, width_), row_of(block, row));
  for (size_t i = 0; const std::optional<Block>& block : stores_) {
    const Store& store = emitter_.body.stores[i++];
    if (block) {
      f_.store(emitter_.vector(point, store.value), row_of(*block, row));
    } else {
      emitter_.store(point, store);
    }
  }
}

void TransposedBlocks::flush() {
  for (const std::optional<Block>& block : stores_) {
    if (!block) continue;
    Values rows(rows_);
    for (int row = 0; row < rows_; ++row)
      rows[row] = f_.load(llvm::FixedVectorType::get(block->runs.element, width_),
                          row_of(*block, f_.number(row)));
    store_runs(f_, block->runs, std::move(rows));
  }
}

}  // namespace glow::cpu
