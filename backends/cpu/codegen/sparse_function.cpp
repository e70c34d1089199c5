// Each weight needs its own rows, so loads are the limit: Zen 3 does two a cycle, whatever their
// size. Four weights therefore come in one load, and their offsets in another, which takes a tile
// of four vectors from 64% to 74% of the peak.
#include <bit>

#include "backends/cpu/codegen/functions.h"
#include "backends/cpu/codegen/primitives.h"
#include "torch_glow/ir/error.h"

namespace glow::cpu {
namespace {

constexpr int kWeights = 4;  // In an entry.
// Multiply-adds in flight, on two units.
constexpr int kChains = 8;
// Short tiles are done with their weights sooner than the processor fetches them by itself. This
// gains 15% on BERT with four rows, and would cost tall tiles 2%.
constexpr int64_t kPrefetchBytes = 4096;

class SparseGenerator {
 public:
  SparseGenerator(FunctionBuilder& f, int vectors)
      : f_(f),
        vectors_(vectors),
        lanes_(f.target.lanes(DType::F32)),
        sets_(2 * vectors >= kChains ? 2 : kWeights),
        type_(f.vector(DType::F32, lanes_)),
        block_(f.pointer_argument(offsetof(SparseArguments, block))),
        stored_(f.pointer_argument(offsetof(SparseArguments, sums))) {}

  void generate() {
    auto& ir = f_.ir;
    const Variable next = f_.variable(f_.pointer_argument(offsetof(SparseArguments, weights)));
    f_.loop(f_.number(0), f_.integer_argument(offsetof(SparseArguments, pairs)), 1, [&](Val) {
      const Val pair = next.get();
      const Val entries =
          unsigned_at(ir.getInt32Ty(), f_.advance(pair, offsetof(SparsePair, entries)));
      next.set(f_.advance(pair, sizeof(SparsePair)));
      const Val end = f_.advance(next.get(), f_.mul(entries, f_.number(sizeof(SparseEntry))));
      sums_.clear();
      for (int i = 0; i < sets_ * vectors_; ++i) sums_.push_back(f_.zeroed(type_));
      f_.repeat([&] {
        add_entry(next.get());
        next.set(f_.advance(next.get(), sizeof(SparseEntry)));
        return ir.CreateICmpNE(next.get(), end);
      });
      store_sums(pair);
    });
  }

 private:
  Val unsigned_at(llvm::Type* type, Val pointer) {
    return f_.ir.CreateZExt(f_.load(type, pointer), f_.ir.getInt64Ty());
  }

  Val line(Val first, Val offset) {
    return f_.advance(first, f_.mul(offset, f_.number(std::bit_ceil<unsigned>(vectors_))));
  }
  Val vector_of(Val line, int v) { return f_.advance(line, int64_t{v} * f_.target.vector_bytes); }

  void add_entry(Val entry) {
    auto& ir = f_.ir;
    if (vectors_ <= 2) f_.prefetch(f_.advance(entry, kPrefetchBytes));
    std::vector<int> picks(lanes_);
    for (int lane = 0; lane < lanes_; ++lane) picks[lane] = lane % kWeights;
    Val values = ir.CreateShuffleVector(f_.load(f_.vector(DType::F32, kWeights), entry), picks);
    // Or else LLVM loads each by itself after all, which is better where shuffles hold up products.
    if (f_.target.spare_adders) values = f_.pinned(values);
    const Val offsets = f_.load(ir.getInt64Ty(), f_.advance(entry, offsetof(SparseEntry, offsets)));
    for (int i = 0; i < kWeights; ++i) {
      for (int lane = 0; lane < lanes_; ++lane) picks[lane] = lane / kWeights * kWeights + i;
      const Val weight = ir.CreateShuffleVector(values, picks);
      const Val rows = line(block_, ir.CreateAnd(ir.CreateLShr(offsets, uint64_t{16} * i), 0xffff));
      for (int v = 0; v < vectors_; ++v) {
        const Variable& sum = sums_[i % sets_ * vectors_ + v];
        sum.set(emit_mul_add(f_, weight, f_.load(type_, vector_of(rows, v)), sum.get()));
      }
    }
  }

  void store_sums(Val pair) {
    auto& ir = f_.ir;
    for (int i = 2 * vectors_; i < sets_ * vectors_; ++i) {
      const Variable& sum = sums_[i - 2 * vectors_];
      sum.set(ir.CreateFAdd(sum.get(), sums_[i].get()));
    }
    std::vector<Val> places;
    for (int64_t side : {0, 1}) {
      const Val column = line(stored_, unsigned_at(ir.getInt16Ty(), f_.advance(pair, 2 * side)));
      for (int v = 0; v < vectors_; ++v) places.push_back(vector_of(column, v));
    }
    f_.when(ir.CreateIsNotNull(f_.integer_argument(offsetof(SparseArguments, resume))), [&] {
      for (size_t i = 0; i < places.size(); ++i)
        sums_[i].set(ir.CreateFAdd(sums_[i].get(), f_.load(type_, places[i])));
    });
    for (size_t i = 0; i < places.size(); ++i) f_.store(sums_[i].get(), places[i]);
  }

  FunctionBuilder& f_;
  int vectors_, lanes_;
  int sets_;  // Of sums: one for each column, or for each weight of an entry.
  llvm::Type* type_;
  Val block_, stored_;
  std::vector<Variable> sums_;
};

}  // namespace

Function<SparseArguments> sparse_function(Jit& jit, int vectors) {
  return Function<SparseArguments>(
      jit.request(text("sparse ", vectors),
                  [vectors](FunctionBuilder& f) { SparseGenerator(f, vectors).generate(); }));
}

}  // namespace glow::cpu
