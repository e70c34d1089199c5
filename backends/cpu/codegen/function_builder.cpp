#include "backends/cpu/codegen/function_builder.h"

#include <llvm/IR/InlineAsm.h>

namespace glow::cpu {

FunctionBuilder::FunctionBuilder(llvm::Module& module, const std::string& name,
                                 const Target& target)
    : module(module),
      target(target),
      ir(module.getContext()),
      function_(
          llvm::Function::Create(llvm::FunctionType::get(ir.getVoidTy(), {ir.getPtrTy()}, false),
                                 llvm::Function::ExternalLinkage, name, module)) {
  function_->setDoesNotThrow();
  const std::string bits = std::to_string(8 * target.vector_bytes);
  function_->addFnAttr("prefer-vector-width", bits);
  function_->addFnAttr("min-legal-vector-width", bits);
  // A spilt vector that straddles two cache lines is slow to read back: it doubled a softmax's
  // time.
  function_->addFnAttr(llvm::Attribute::getWithStackAlignment(module.getContext(),
                                                              llvm::Align(target.vector_bytes)));
  function_->addFnAttr("stackrealign");
  ir.SetInsertPoint(new_block());
}

llvm::Type* FunctionBuilder::type(DType dtype) {
  if (dtype == DType::F32) return ir.getFloatTy();
  if (dtype == DType::F64) return ir.getDoubleTy();
  return ir.getIntNTy(dtype == DType::Bool ? 1 : 8 * size_of(dtype));
}

Val FunctionBuilder::splat(Val value, int width) {
  return value->getType()->isVectorTy() ? value : ir.CreateVectorSplat(width, value);
}

Val FunctionBuilder::lane_numbers(llvm::Type* element, int width) {
  std::vector<llvm::Constant*> numbers(width);
  for (int lane = 0; lane < width; ++lane) numbers[lane] = llvm::ConstantInt::get(element, lane);
  return llvm::ConstantVector::get(numbers);
}

Val FunctionBuilder::lanes(Val vector, int first, int count) {
  const auto width =
      static_cast<int>(llvm::cast<llvm::FixedVectorType>(vector->getType())->getNumElements());
  std::vector<int> picks(count);
  for (int i = 0; i < count; ++i) picks[i] = std::min(first + i, width - 1);
  return ir.CreateShuffleVector(vector, picks);
}

Val FunctionBuilder::pinned(Val value) {
  llvm::Type* type = value->getType();
  auto* nothing = llvm::InlineAsm::get(llvm::FunctionType::get(type, {type}, false), "",
                                       type->isVectorTy() ? "=v,0" : "=r,0", true);
  return ir.CreateCall(nothing, {value});
}

void FunctionBuilder::forget_memory() {
  ir.CreateFence(llvm::AtomicOrdering::SequentiallyConsistent, llvm::SyncScope::SingleThread);
}

Val FunctionBuilder::read(llvm::Type* type, Val pointer) {
  auto* value = llvm::cast<llvm::LoadInst>(load(type, pointer));
  if (inputs_change) return value;
  value->setMetadata(llvm::LLVMContext::MD_invariant_load, llvm::MDNode::get(ir.getContext(), {}));
  return value;
}

Val FunctionBuilder::load(llvm::Type* type, Val pointer) {
  return ir.CreateAlignedLoad(type, pointer, llvm::Align(1));
}

void FunctionBuilder::store(Val value, Val pointer) {
  ir.CreateAlignedStore(value, pointer, llvm::Align(1));
}

void FunctionBuilder::prefetch(Val pointer, int level) {
  ir.CreateIntrinsic(llvm::Intrinsic::prefetch, {ir.getPtrTy()},
                     {pointer, ir.getInt32(0), ir.getInt32(4 - level), ir.getInt32(1)});
}

Val FunctionBuilder::integer_argument(size_t offset) {
  return read(ir.getInt64Ty(), advance(function_->getArg(0), static_cast<int64_t>(offset)));
}

Val FunctionBuilder::pointer_argument(size_t offset) {
  return read(ir.getPtrTy(), advance(function_->getArg(0), static_cast<int64_t>(offset)));
}

Val FunctionBuilder::float_argument(size_t offset) {
  return read(ir.getFloatTy(), advance(function_->getArg(0), static_cast<int64_t>(offset)));
}

Val FunctionBuilder::zeros() {
  if (zeros_ == nullptr) {
    auto* array = llvm::ArrayType::get(ir.getInt64Ty(), 128);
    zeros_ = llvm::cast<llvm::GlobalVariable>(module.getOrInsertGlobal("zeros", array));
    zeros_->setInitializer(llvm::Constant::getNullValue(array));
    zeros_->setLinkage(llvm::GlobalValue::PrivateLinkage);
    zeros_->setConstant(true);
    zeros_->setAlignment(llvm::Align(64));
  }
  return zeros_;
}

llvm::AllocaInst* FunctionBuilder::stack_memory(llvm::Type* type, int count) {
  llvm::IRBuilder<> entry(&function_->getEntryBlock(), function_->getEntryBlock().begin());
  return entry.CreateAlloca(count == 1 ? type : llvm::ArrayType::get(type, count));
}

Variable FunctionBuilder::variable(Val initial, bool in_memory) {
  const Variable result(ir, stack_memory(initial->getType(), 1), in_memory);
  result.set(initial);
  return result;
}

void FunctionBuilder::loop(Val begin, Val end, int64_t step, llvm::function_ref<void(Val)> body) {
  const auto* length = llvm::dyn_cast<llvm::ConstantInt>(sub(end, begin));
  if (length != nullptr && length->getSExtValue() <= step) {
    if (length->getSExtValue() > 0) body(begin);
    return;
  }
  const Variable counter = variable(begin);
  when(ir.CreateICmpSLT(begin, end), [&] {
    repeat([&] {
      const Val current = counter.get();
      body(current);
      counter.set(ir.CreateNSWAdd(current, number(step)));
      return ir.CreateICmpSLT(counter.get(), end);
    });
  });
}

void FunctionBuilder::repeat(llvm::function_ref<Val()> body) {
  llvm::BasicBlock* head = new_block();
  ir.CreateBr(head);
  ir.SetInsertPoint(head);
  const Val again = body();
  llvm::BasicBlock* after = new_block();
  ir.CreateCondBr(again, head, after);
  ir.SetInsertPoint(after);
}

void FunctionBuilder::when(Val condition, llvm::function_ref<void()> body) {
  choose(condition, body, [] {});
}

void FunctionBuilder::choose(Val condition, llvm::function_ref<void()> body,
                             llvm::function_ref<void()> otherwise) {
  llvm::BasicBlock *yes = new_block(), *no = new_block(), *after = new_block();
  ir.CreateCondBr(condition, yes, no);
  for (const auto& [block, emit] : {std::pair(yes, body), std::pair(no, otherwise)}) {
    ir.SetInsertPoint(block);
    emit();
    ir.CreateBr(after);
  }
  ir.SetInsertPoint(after);
}

llvm::BasicBlock* FunctionBuilder::new_block() {
  return llvm::BasicBlock::Create(ir.getContext(), "", function_);
}

void for_each_tile_place(int64_t rows, int64_t vectors,
                         llvm::function_ref<void(int64_t, int64_t)> visit) {
  for (int64_t i = 0; i < rows * vectors; ++i) {
    if (vectors <= rows) {
      visit(i / vectors, i % vectors);
    } else {
      visit(i % rows, i / rows);
    }
  }
}

}  // namespace glow::cpu
