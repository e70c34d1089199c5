#pragma once

#include <llvm/IR/MDBuilder.h>

#include "backends/cpu/codegen/function_builder.h"

namespace glow::cpu {

// An I64 index, clamped to lie below `extent`. If that changes it, the bool at `strayed` is set.
inline Val emit_checked_index(FunctionBuilder& f, Val index, Val extent, Val strayed) {
  auto& ir = f.ir;
  const Variable result = f.variable(index);
  llvm::BasicBlock* test = ir.GetInsertBlock();
  f.when(ir.CreateICmpUGE(index, extent), [&] {
    f.store(ir.getInt8(1), strayed);
    result.set(ir.CreateSelect(ir.CreateIsNeg(index), f.number(0), f.sub(extent, f.number(1))));
  });
  test->getTerminator()->setMetadata(
      llvm::LLVMContext::MD_prof, llvm::MDBuilder(ir.getContext()).createUnlikelyBranchWeights());
  return result.get();
}

}  // namespace glow::cpu
