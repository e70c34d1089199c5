#pragma once

#include "backends/cpu/codegen/primitives.h"

namespace glow::cpu {

inline DType key_type(DType dtype) { return size_of(dtype) == 8 ? DType::I64 : DType::I32; }

// A signed integer that is ordered as a value of a compute type is. Both zeros have one key, and
// every NaN has the greatest.
inline Val emit_order_key(FunctionBuilder& f, Val x, DType dtype) {
  auto& ir = f.ir;
  if (!is_float(dtype)) return emit_cast(f, x, dtype, key_type(dtype));
  llvm::Type* type = f.shaped_like(x, f.type(key_type(dtype)));
  const unsigned width = type->getScalarSizeInBits();
  const Val most = llvm::ConstantInt::get(type, llvm::APInt::getSignedMaxValue(width));
  const Val bits = ir.CreateBitCast(x, type), sign = ir.CreateAShr(bits, width - 1);
  const Val key = f.sub(ir.CreateXor(ir.CreateAnd(bits, most), sign), sign);
  return ir.CreateSelect(ir.CreateFCmpUNO(x, x), most, key);
}

}  // namespace glow::cpu
