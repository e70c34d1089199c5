#pragma once

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/Module.h>

#include "backends/cpu/target.h"

namespace glow::cpu {

using Val = llvm::Value*;

// A value that is assigned more than once; LLVM makes registers of them, unless they are
// `in_memory`.
class Variable {
 public:
  Variable(llvm::IRBuilder<>& ir, llvm::AllocaInst* place, bool in_memory)
      : ir_(&ir), place_(place), in_memory_(in_memory) {}
  Val get() const { return ir_->CreateLoad(place_->getAllocatedType(), place_, in_memory_); }
  void set(Val value) const { ir_->CreateStore(value, place_, in_memory_); }

 private:
  llvm::IRBuilder<>* ir_;
  llvm::AllocaInst* place_;
  bool in_memory_;
};

// Structured code on top of LLVM's builder, for a function that takes a pointer to its arguments.
// Integers that count or address are 64 bits wide.
class FunctionBuilder {
 public:
  FunctionBuilder(llvm::Module& module, const std::string& name, const Target& target);

  // In registers a Bool is one bit, and a half type is its 16 bits.
  llvm::Type* type(DType dtype);
  llvm::Type* memory_type(DType dtype) {
    return dtype == DType::Bool ? ir.getInt8Ty() : type(dtype);
  }
  llvm::Type* vector(DType dtype, int width) {
    return llvm::FixedVectorType::get(type(dtype), width);
  }
  // `element`, or a vector of it as wide as `like` is.
  static llvm::Type* shaped_like(Val like, llvm::Type* element) {
    return like->getType()->getWithNewType(element);
  }
  // A scalar in every lane; a vector as it is.
  Val splat(Val value, int width);
  // 0, 1, ..., width - 1.
  Val lane_numbers(llvm::Type* element, int width);
  // `count` lanes from `first`; those past the end are undefined.
  Val lanes(Val vector, int first, int count);

  // The same value, but pinned values are computed in the order in which they were pinned. LLVM's
  // own order spills when a loop needs every register. For x86.
  Val pinned(Val value);
  // Loads are neither moved across this, nor merged with earlier ones.
  void forget_memory();

  Val number(int64_t value) { return ir.getInt64(value); }
  Val add(Val a, Val b) { return ir.CreateAdd(a, b); }
  Val sub(Val a, Val b) { return ir.CreateSub(a, b); }
  Val mul(Val a, Val b) { return ir.CreateMul(a, b); }
  Val min(Val a, Val b) { return ir.CreateSelect(ir.CreateICmpSLT(a, b), a, b); }
  Val advance(Val pointer, Val bytes) { return ir.CreatePtrAdd(pointer, bytes); }
  Val advance(Val pointer, int64_t bytes) { return advance(pointer, number(bytes)); }

  // A load of memory that does not change while the function runs.
  Val read(llvm::Type* type, Val pointer);
  Val load(llvm::Type* type, Val pointer);
  void store(Val value, Val pointer);
  // For reading, into the cache of this level, 1 or 2.
  void prefetch(Val pointer, int level = 2);
  Val integer_argument(size_t offset);
  Val pointer_argument(size_t offset);
  Val float_argument(size_t offset);
  // Memory full of zeros, as large as the widest vector.
  Val zeros();

  llvm::AllocaInst* stack_memory(llvm::Type* type, int count);
  Variable variable(Val initial, bool in_memory = false);
  Variable zeroed(llvm::Type* type, bool in_memory = false) {
    return variable(llvm::Constant::getNullValue(type), in_memory);
  }
  // for (i = begin; i < end; i += step) body(i)
  void loop(Val begin, Val end, int64_t step, llvm::function_ref<void(Val)> body);
  // do body() while (its result)
  void repeat(llvm::function_ref<Val()> body);
  void when(Val condition, llvm::function_ref<void()> body);
  void choose(Val condition, llvm::function_ref<void()> body, llvm::function_ref<void()> otherwise);

  llvm::Module& module;
  const Target& target;
  llvm::IRBuilder<> ir;
  bool inputs_change = false;  // If so, `read` is an ordinary load.

 private:
  llvm::BasicBlock* new_block();

  llvm::Function* function_;
  llvm::GlobalVariable* zeros_ = nullptr;
};

// The cache that a product's next weights go to. On Zen 5 the first level is up to 8% faster.
inline int weights_level(const Target& target) {
  return target.spare_adders && target.vector_bytes == 64 ? 1 : 2;
}

// Visits (row, vector) so that the operand with fewer vectors stays in registers, while the other
// passes through one.
void for_each_tile_place(int64_t rows, int64_t vectors,
                         llvm::function_ref<void(int64_t, int64_t)> visit);

}  // namespace glow::cpu
