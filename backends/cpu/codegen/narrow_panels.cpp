#include "backends/cpu/codegen/narrow_panels.h"

#include "backends/cpu/codegen/primitives.h"

namespace glow::cpu {

// Shuffles are cheapest within 16 bytes, so the first two quarters share the columns of each 16.
Val zipped_rows(FunctionBuilder& f, DType dtype, int quarters, int64_t v, PanelReader read) {
  const int lanes = f.target.lanes(dtype);
  if (quarters > 1 && v < 2) {
    const Val first = read(0, 0, lanes);
    return emit_zip(f, first, read(1, 0, lanes), 16 / size_of(dtype), v);
  }
  const auto widened = [&](int row) {
    return f.lanes(read(row, v * lanes / 2, lanes / 2), 0, lanes);
  };
  const Val first = widened(0);
  return emit_zip(f, first, widened(1), lanes, 0);
}

Val repeated_pair(FunctionBuilder& f, DType dtype, Val place, int64_t bytes) {
  const int lanes = f.target.lanes(dtype);
  if (bytes == size_of(dtype)) {
    const Val one = f.splat(f.load(f.type(dtype), place), lanes);
    std::vector<int> picks(lanes);
    for (int lane = 0; lane < lanes; ++lane) picks[lane] = lane + lane % 2 * lanes;
    return f.ir.CreateShuffleVector(one, llvm::Constant::getNullValue(one->getType()), picks);
  }
  const Val bits = f.ir.CreateZExt(f.load(f.ir.getIntNTy(8 * bytes), place),
                                   f.ir.getIntNTy(16 * size_of(dtype)));
  if (size_of(dtype) == 4)
    return f.ir.CreateBitCast(f.splat(bits, lanes / 2), f.vector(dtype, lanes));
  std::vector<int> picks(lanes);
  for (int lane = 0; lane < lanes; ++lane) picks[lane] = lane % 2;
  return f.ir.CreateShuffleVector(f.ir.CreateBitCast(bits, f.vector(dtype, 2)), picks);
}

std::vector<Val> column_sums(FunctionBuilder& f, DType dtype, std::span<const Variable> sums) {
  const int lanes = f.target.lanes(dtype);
  std::vector<Val> columns;
  if (sums.size() > 1) {
    const Val first = sums[0].get();
    columns.push_back(emit_neighbour_sums(f, first, sums[1].get(), 16 / size_of(dtype)));
  }
  if (sums.size() != 2) {
    const Val last = sums.back().get();
    columns.push_back(f.lanes(emit_neighbour_sums(f, last, last, lanes), 0, lanes / 2));
  }
  return columns;
}

}  // namespace glow::cpu
