#include "backends/cpu/codegen/primitives.h"

#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/IntrinsicsX86.h>

#include <cmath>

#include "backends/cpu/jit.h"
#include "torch_glow/ir/error.h"

namespace glow::cpu {
namespace {

using llvm::ConstantFP;
using llvm::ConstantInt;
namespace intrinsic = llvm::Intrinsic;

Val integer_like(Val like, int64_t value) { return ConstantInt::getSigned(like->getType(), value); }

Val smallest(llvm::Type* type) {
  return ConstantInt::get(type, llvm::APInt::getSignedMinValue(type->getScalarSizeInBits()));
}

Val widen_half(FunctionBuilder& f, Val bits, DType from) {
  auto& ir = f.ir;
  if (from == DType::F16 && !bits->getType()->isVectorTy()) {
    // LLVM 22 would insert it into a register that is in use, and so chain a loop's steps.
    const Val words = ir.CreateInsertElement(llvm::Constant::getNullValue(f.vector(DType::I32, 4)),
                                             ir.CreateZExt(bits, ir.getInt32Ty()), uint64_t{0});
    const Val halves = f.lanes(ir.CreateBitCast(words, f.vector(from, 8)), 0, 4);
    return ir.CreateExtractElement(widen_half(f, halves, from), uint64_t{0});
  }
  llvm::Type* single = f.shaped_like(bits, ir.getFloatTy());
  if (from == DType::F16)
    return ir.CreateFPExt(ir.CreateBitCast(bits, f.shaped_like(bits, ir.getHalfTy())), single);
  return ir.CreateBitCast(
      ir.CreateShl(ir.CreateZExt(bits, f.shaped_like(bits, ir.getInt32Ty())), 16), single);
}

Val narrow_to_half(FunctionBuilder& f, Val x, DType to) {
  auto& ir = f.ir;
  llvm::Type* result = f.shaped_like(x, ir.getInt16Ty());
  if (to == DType::F16)
    return ir.CreateBitCast(ir.CreateFPTrunc(x, f.shaped_like(x, ir.getHalfTy())), result);
  // Ties go to even: add just under a half, and the last kept bit.
  const Val bits = ir.CreateBitCast(x, f.shaped_like(x, ir.getInt32Ty()));
  const Val bias =
      ir.CreateAdd(ir.CreateAnd(ir.CreateLShr(bits, 16), 1), integer_like(bits, 0x7fff));
  const Val rounded = ir.CreateLShr(ir.CreateAdd(bits, bias), 16);
  return ir.CreateTrunc(
      ir.CreateSelect(ir.CreateFCmpUNO(x, x), integer_like(bits, 0x7fc0), rounded), result);
}

Val float_to_integer(FunctionBuilder& f, Val x, DType to) {
  auto& ir = f.ir;
  const int bits = to == DType::I64 || to == DType::U8 ? 64 : 32;
  llvm::Type* wide = f.shaped_like(x, ir.getIntNTy(bits));
  const Val fits = ir.CreateFCmpOLT(ir.CreateUnaryIntrinsic(intrinsic::fabs, x),
                                    ConstantFP::get(x->getType(), std::ldexp(1.0, bits - 1)));
  return ir.CreateTrunc(ir.CreateSelect(fits, ir.CreateFPToSI(x, wide), smallest(wide)),
                        f.shaped_like(x, f.type(to)));
}

// select(a > b, a, b) is one instruction, and passes on a NaN in b. One in a is added as a mask.
Val float_extreme(FunctionBuilder& f, bool greatest, Val a, Val b) {
  auto& ir = f.ir;
  if (llvm::isa<llvm::Constant>(b)) std::swap(a, b);
  const Val chosen =
      ir.CreateSelect(greatest ? ir.CreateFCmpOGT(a, b) : ir.CreateFCmpOLT(a, b), a, b);
  const Val is_nan = ir.CreateFCmpUNO(a, a);
  if (auto* known = llvm::dyn_cast<llvm::Constant>(is_nan);
      known != nullptr && known->isNullValue())
    return chosen;
  llvm::Type* bits = f.shaped_like(a, ir.getIntNTy(a->getType()->getScalarSizeInBits()));
  return ir.CreateBitCast(ir.CreateOr(ir.CreateBitCast(chosen, bits), ir.CreateSExt(is_nan, bits)),
                          a->getType());
}

Val integer_quotient(FunctionBuilder& f, bool remainder, Val a, Val b, DType dtype) {
  auto& ir = f.ir;
  Val traps = ir.CreateICmpEQ(b, integer_like(b, 0));
  if (is_signed(dtype)) {
    traps = ir.CreateOr(traps, ir.CreateAnd(ir.CreateICmpEQ(b, integer_like(b, -1)),
                                            ir.CreateICmpEQ(a, smallest(a->getType()))));
  }
  const auto* constant =
      llvm::dyn_cast_or_null<ConstantInt>(b->getType()->isVectorTy() ? llvm::getSplatValue(b) : b);
  if (constant == nullptr || constant->isZero() || constant->isMinusOne()) {
    b = ir.CreateSelect(traps, integer_like(b, 1), b);
  }
  if (size_of(dtype) < 8 && !llvm::isa<llvm::Constant>(b)) {
    // No vector unit divides integers, and a float's quotient of narrow ones truncates exactly.
    const DType real = dtype == DType::I32 ? DType::F64 : DType::F32;
    const Val ratio = ir.CreateFDiv(emit_cast(f, a, dtype, real), emit_cast(f, b, dtype, real));
    const Val quotient =
        ir.CreateTrunc(ir.CreateFPToSI(ratio, f.shaped_like(a, ir.getInt32Ty())), a->getType());
    return remainder ? ir.CreateSub(a, ir.CreateMul(quotient, b)) : quotient;
  }
  if (remainder) return is_signed(dtype) ? ir.CreateSRem(a, b) : ir.CreateURem(a, b);
  return is_signed(dtype) ? ir.CreateSDiv(a, b) : ir.CreateUDiv(a, b);
}

Val shift(FunctionBuilder& f, bool left, Val a, Val count, DType dtype) {
  auto& ir = f.ir;
  const Val last = integer_like(count, 8 * size_of(dtype) - 1);
  const Val valid = ir.CreateICmpULE(count, last);
  count = ir.CreateSelect(valid, count, last);
  if (!left && is_signed(dtype)) return ir.CreateAShr(a, count);
  return ir.CreateSelect(valid, left ? ir.CreateShl(a, count) : ir.CreateLShr(a, count),
                         integer_like(a, 0));
}

Val call(FunctionBuilder& f, const std::string& name, const std::vector<Val>& operands) {
  llvm::Type* type = operands[0]->getType();
  const std::vector<llvm::Type*> types(operands.size(), type);
  auto* result = f.ir.CreateCall(
      f.module.getOrInsertFunction(name, llvm::FunctionType::get(type, types, false)), operands);
  result->setDoesNotAccessMemory();
  result->setDoesNotThrow();
  result->addFnAttr(llvm::Attribute::WillReturn);
  return result;
}

// The function's name under the vector function ABI, which glibc's libmvec follows.
std::string vector_name(const FunctionBuilder& f, const std::string& name, size_t operands,
                        DType dtype) {
#ifdef __aarch64__
  const char isa = 'n';
#else
  const bool avx2 = f.target.features.find("+avx2") != std::string::npos;
  const char isa = f.target.vector_bytes == 64   ? 'e'
                   : f.target.vector_bytes == 16 ? 'b'
                   : avx2                        ? 'd'
                                                 : 'c';
#endif
  return text("_ZGV", isa, 'N', f.target.lanes(dtype), std::string(operands, 'v'), '_', name);
}

Val library_call(FunctionBuilder& f, ScalarOp op, std::span<const Val> operands, DType dtype) {
  const std::string name = text(info(op).name, dtype == DType::F32 ? "f" : "");
  auto* type = llvm::dyn_cast<llvm::FixedVectorType>(operands[0]->getType());
  if (type == nullptr) return call(f, name, {operands.begin(), operands.end()});

  const auto width = static_cast<int>(type->getNumElements());
  const std::string wide_name = vector_name(f, name, operands.size(), dtype);
  const int step = width > 1 && has_library_function(wide_name) ? f.target.lanes(dtype) : 1;
  std::vector<Val> parts;
  for (int first = 0; first < width; first += step) {
    std::vector<Val> arguments;
    for (Val operand : operands) {
      arguments.push_back(step == 1 ? f.ir.CreateExtractElement(operand, first)
                                    : f.lanes(operand, first, step));
    }
    parts.push_back(f.splat(call(f, step == 1 ? name : wide_name, arguments), 1));
  }
  return f.lanes(parts.size() == 1 ? parts[0] : llvm::concatenateVectors(f.ir, parts), 0, width);
}

// While the quotient is a small enough integer, a fused multiply-add gives the remainder exactly.
Val float_remainder(FunctionBuilder& f, Val a, Val b, DType dtype) {
  auto& ir = f.ir;
  const auto constant = [&](double value) { return ConstantFP::get(a->getType(), value); };
  const Val x = ir.CreateUnaryIntrinsic(intrinsic::fabs, a),
            y = ir.CreateUnaryIntrinsic(intrinsic::fabs, b);
  const Val quotient = ir.CreateUnaryIntrinsic(intrinsic::trunc, ir.CreateFDiv(x, y));
  const Val rest =
      ir.CreateIntrinsic(intrinsic::fma, {a->getType()}, {ir.CreateFNeg(quotient), y, x});
  // The division may have rounded up to a whole number.
  const Val mended =
      ir.CreateSelect(ir.CreateFCmpOLT(rest, constant(0)), ir.CreateFAdd(rest, y), rest);
  const Variable result = f.variable(ir.CreateBinaryIntrinsic(intrinsic::copysign, mended, a));
  const Val hard =
      ir.CreateOr(ir.CreateFCmpUGE(quotient, constant(dtype == DType::F32 ? 0x1p23 : 0x1p52)),
                  ir.CreateFCmpUNO(rest, rest));
  f.when(hard->getType()->isVectorTy() ? ir.CreateOrReduce(hard) : hard,
         [&] { result.set(library_call(f, ScalarOp::Rem, std::array{a, b}, dtype)); });
  return result.get();
}

}  // namespace

Val emit_cast(FunctionBuilder& f, Val value, DType from, DType to) {
  auto& ir = f.ir;
  if (from == to) return value;
  if (is_half(from)) return emit_cast(f, widen_half(f, value, from), DType::F32, to);
  if (is_half(to)) return narrow_to_half(f, emit_cast(f, value, from, DType::F32), to);
  llvm::Type* type = f.shaped_like(value, f.type(to));
  if (to == DType::Bool) {
    const Val zero = llvm::Constant::getNullValue(value->getType());
    return is_float(from) ? ir.CreateFCmpUNE(value, zero) : ir.CreateICmpNE(value, zero);
  }
  if (is_float(from))
    return is_float(to) ? ir.CreateFPCast(value, type) : float_to_integer(f, value, to);
  if (is_float(to))
    return is_signed(from) ? ir.CreateSIToFP(value, type) : ir.CreateUIToFP(value, type);
  return ir.CreateIntCast(value, type, is_signed(from));
}

Val emit_mul_add(FunctionBuilder& f, Val a, Val b, Val c) {
  if (!a->getType()->isFPOrFPVectorTy()) return f.add(f.mul(a, b), c);
  return f.ir.CreateIntrinsic(intrinsic::fmuladd, {a->getType()}, {a, b, c});
}

Val emit_bf16_dot(FunctionBuilder& f, Val a, Val b, Val sums) {
  auto* pairs = llvm::FixedVectorType::get(f.ir.getBFloatTy(), f.target.lanes(DType::BF16));
  return f.ir.CreateIntrinsic(sums->getType(), llvm::Intrinsic::x86_avx512bf16_dpbf16ps_512,
                              {sums, f.ir.CreateBitCast(a, pairs), f.ir.CreateBitCast(b, pairs)});
}

Val emit_zip(FunctionBuilder& f, Val a, Val b, int64_t side, int64_t half) {
  const int64_t lanes = llvm::cast<llvm::FixedVectorType>(a->getType())->getNumElements();
  std::vector<int> picks(lanes);
  for (int64_t i = 0; i < lanes; ++i)
    picks[i] = static_cast<int>(i / side * side + (half * side + i % side) / 2 + i % 2 * lanes);
  return f.ir.CreateShuffleVector(a, b, picks);
}

Val emit_neighbour_sums(FunctionBuilder& f, Val a, Val b, int64_t side) {
  const int64_t lanes = llvm::cast<llvm::FixedVectorType>(a->getType())->getNumElements();
  std::array<Val, 2> terms{};
  for (int second : {0, 1}) {
    std::vector<int> picks(lanes);
    for (int64_t i = 0; i < lanes; ++i) {
      const int64_t place = 2 * (i % side) + second;
      picks[i] = static_cast<int>(i / side * side + place % side + place / side * lanes);
    }
    terms[second] = f.ir.CreateShuffleVector(a, b, picks);
  }
  return a->getType()->isFPOrFPVectorTy() ? f.ir.CreateFAdd(terms[0], terms[1])
                                          : f.add(terms[0], terms[1]);
}

Val emit_sum_of_lanes(FunctionBuilder& f, Val floats) {
  auto* total = llvm::cast<llvm::Instruction>(
      f.ir.CreateFAddReduce(llvm::ConstantFP::getNegativeZero(f.ir.getFloatTy()), floats));
  total->setHasAllowReassoc(true);
  return total;
}

Val emit_literal(FunctionBuilder& f, Val bits, DType dtype) {
  if (!is_float(dtype)) return f.ir.CreateTrunc(bits, f.type(dtype));
  return f.ir.CreateFPCast(f.ir.CreateBitCast(bits, f.ir.getDoubleTy()), f.type(dtype));
}

Val emit_primitive(FunctionBuilder& f, ScalarOp op, std::span<const Val> operands, DType from,
                   DType to) {
  using enum ScalarOp;
  auto& ir = f.ir;
  const bool real = is_float(from), sign = is_signed(from);
  const Val a = operands[0], b = operands.size() > 1 ? operands[1] : nullptr;
  switch (op) {
    case Cast: return emit_cast(f, a, from, to);
    case Bitcast: return ir.CreateBitCast(a, f.shaped_like(a, f.type(to)));
    case Neg: return real ? ir.CreateFNeg(a) : ir.CreateNeg(a);
    case Abs:
      if (real) return ir.CreateUnaryIntrinsic(intrinsic::fabs, a);
      return sign ? ir.CreateBinaryIntrinsic(intrinsic::abs, a, ir.getFalse()) : a;
    case Not: return ir.CreateNot(a);
    case Floor: return ir.CreateUnaryIntrinsic(intrinsic::floor, a);
    case Ceil: return ir.CreateUnaryIntrinsic(intrinsic::ceil, a);
    case Round: return ir.CreateUnaryIntrinsic(intrinsic::nearbyint, a);
    case Trunc: return ir.CreateUnaryIntrinsic(intrinsic::trunc, a);
    case Sqrt: return ir.CreateUnaryIntrinsic(intrinsic::sqrt, a);
    case Add: return real ? ir.CreateFAdd(a, b) : ir.CreateAdd(a, b);
    case Sub: return real ? ir.CreateFSub(a, b) : ir.CreateSub(a, b);
    case Mul: return real ? ir.CreateFMul(a, b) : ir.CreateMul(a, b);
    case Div: return real ? ir.CreateFDiv(a, b) : integer_quotient(f, false, a, b, from);
    case Rem: return real ? float_remainder(f, a, b, from) : integer_quotient(f, true, a, b, from);
    case Min:
      return real ? float_extreme(f, false, a, b)
                  : ir.CreateSelect(sign ? ir.CreateICmpSLT(a, b) : ir.CreateICmpULT(a, b), a, b);
    case Max:
      return real ? float_extreme(f, true, a, b)
                  : ir.CreateSelect(sign ? ir.CreateICmpSGT(a, b) : ir.CreateICmpUGT(a, b), a, b);
    case CopySign: return ir.CreateBinaryIntrinsic(intrinsic::copysign, a, b);
    case And: return ir.CreateAnd(a, b);
    case Or: return ir.CreateOr(a, b);
    case Xor: return ir.CreateXor(a, b);
    case Shl:
    case Shr: return shift(f, op == Shl, a, b, from);
    case Eq: return real ? ir.CreateFCmpOEQ(a, b) : ir.CreateICmpEQ(a, b);
    case Ne: return real ? ir.CreateFCmpUNE(a, b) : ir.CreateICmpNE(a, b);
    case Lt:
      return real ? ir.CreateFCmpOLT(a, b) : sign ? ir.CreateICmpSLT(a, b) : ir.CreateICmpULT(a, b);
    case Le:
      return real ? ir.CreateFCmpOLE(a, b) : sign ? ir.CreateICmpSLE(a, b) : ir.CreateICmpULE(a, b);
    case Select: return ir.CreateSelect(a, b, operands[2]);
    case MulAdd: return emit_mul_add(f, a, b, operands[2]);
    case Exp:
    case Expm1:
    case Log:
    case Log1p:
    case Log2:
    case Log10:
    case Sin:
    case Cos:
    case Tan:
    case Asin:
    case Acos:
    case Atan:
    case Sinh:
    case Cosh:
    case Tanh:
    case Asinh:
    case Acosh:
    case Atanh:
    case Erf:
    case Erfc:
    case Pow:
    case Atan2:
    case Hypot: return library_call(f, op, operands, from);
    case Lgamma:
    case NormalCdf: break;
  }
  fail(info(op).name, " was not expanded");
}

}  // namespace glow::cpu
