// A step multiplies a word of four U8 codes from each row with a word of I8 codes in each lane.
#include "backends/cpu/codegen/integer_run.h"

#include <llvm/IR/IntrinsicsAArch64.h>
#include <llvm/IR/IntrinsicsX86.h>

#include <bit>

#include "backends/cpu/codegen/narrow_panels.h"
#include "torch_glow/passes/integer_panels.h"

namespace glow::cpu {
namespace {

namespace intrinsic = llvm::Intrinsic;

// For vectors of 16, 32 and 64 bytes.
using BySize = std::array<intrinsic::ID, 3>;
constexpr BySize kBytePairs{intrinsic::x86_ssse3_pmadd_ub_sw_128, intrinsic::x86_avx2_pmadd_ub_sw,
                            intrinsic::x86_avx512_pmaddubs_w_512};
constexpr BySize kShortPairs{intrinsic::x86_sse2_pmadd_wd, intrinsic::x86_avx2_pmadd_wd,
                             intrinsic::x86_avx512_pmaddw_d_512};
constexpr BySize kVnni{intrinsic::x86_avx512_vpdpbusd_128, intrinsic::x86_avx512_vpdpbusd_256,
                       intrinsic::x86_avx512_vpdpbusd_512};

constexpr int kSteps = kRunDepth / kWordDepth;

class Run {
 public:
  Run(FunctionBuilder& f, std::span<const Val> rows, std::span<const Val> panels, int quarters,
      std::span<const Variable> sums)
      : f_(f),
        ir_(f.ir),
        rows_(rows),
        panels_(panels),
        sums_(sums),
        quarters_(quarters),
        steps_(quarters > 0 ? kSteps / 2 : kSteps),
        bytes_(f.vector(DType::I8, f.target.lanes(DType::I8))),
        shorts_(f.vector(DType::I16, f.target.lanes(DType::I16))),
        words_(f.vector(DType::I32, f.target.lanes(DType::I32))) {}

  void add(Val bounds) {
    switch (f_.target.integer_dot) {
      case IntegerDot::None: return add_halves();
      case IntegerDot::Pairs: return add_by_bound(bounds);
      case IntegerDot::Vnni:
        return add_words([&](Val sum, Val a, Val b) { return x86(kVnni, {sum, a, b}); });
      case IntegerDot::ArmMixed:
        return add_words(
            [&](Val sum, Val a, Val b) { return arm(intrinsic::aarch64_neon_usdot, sum, a, b); });
      case IntegerDot::ArmSigned: return add_signed();
    }
  }

 private:
  using Totals = std::vector<Val>;
  using Product = llvm::function_ref<Val(Val total, Val a, Val b)>;
  using Prepare = llvm::function_ref<Val(Val operand, bool is_row)>;

  void add_by_bound(Val bounds) {
    const int shift = std::countr_zero<uint64_t>(kSteps * f_.target.panel_bytes());
    Val bound = nullptr;
    for (Val panel : panels_) {
      const Val place =
          f_.add(bounds, ir_.CreateLShr(ir_.CreatePtrToInt(panel, ir_.getInt64Ty()), shift));
      const Val own = f_.load(ir_.getInt8Ty(), ir_.CreateIntToPtr(place, ir_.getPtrTy()));
      bound = bound == nullptr ? own : ir_.CreateOr(bound, own);
    }
    const auto is_set = [&](Val bits, uint8_t bit) {
      return ir_.CreateIsNotNull(ir_.CreateAnd(bits, bit));
    };
    const Variable overflows = f_.variable(bound);
    f_.when(is_set(bound, kSetOverflows), [&] {
      const Val for_small =
          ir_.CreateZExt(is_set(bound, kSetOfSmallCodesOverflows), bound->getType());
      overflows.set(ir_.CreateSelect(has_small_codes(), for_small, bound));
    });
    const auto add_pairs = [&] {
      add_words([&](Val sum, Val a, Val b) { return plus(sum, widened(x86(kBytePairs, {a, b}))); });
    };
    f_.choose(
        is_set(overflows.get(), kSetOverflows),
        [&] {
          f_.choose(is_set(overflows.get(), kPairOverflows), [&] { add_halves(); }, add_pairs);
        },
        [&] { add_in_shorts(); });
  }

  // Most codes are under 128 after a ReLU, or if they were calibrated for seven bits.
  Val has_small_codes() {
    llvm::Type* run = f_.vector(DType::I8, kRunDepth);
    Val bits = llvm::Constant::getNullValue(run);
    for (Val row : rows_) bits = ir_.CreateOr(f_.load(run, row), bits);
    return ir_.CreateIsNull(ir_.CreateBitCast(ir_.CreateIsNeg(bits), ir_.getIntNTy(kRunDepth)));
  }

  // On Zen 3 this is 1.37 times as fast as widening each pair.
  void add_in_shorts() {
    Totals totals(sums_.size());
    for (int step = 0; step < steps_; ++step) {
      multiply(totals, step,
               [&](Val total, Val a, Val b) { return plus(total, x86(kBytePairs, {a, b})); });
    }
    for (size_t i = 0; i < totals.size(); ++i)
      sums_[i].set(plus(sums_[i].get(), widened(totals[i])));
  }

  void add_words(Product product, Prepare prepare = nullptr) {
    Totals totals = current();
    for (int step = 0; step < steps_; ++step) multiply(totals, step, product, prepare);
    keep(totals);
  }

  // The even bytes and then the odd ones, each widened to 16 bits.
  void add_halves() {
    Totals totals = current();
    for (int step = 0; step < steps_; ++step) {
      for (const bool odd : {false, true}) {
        multiply(
            totals, step, [&](Val sum, Val a, Val b) { return plus(sum, short_pairs(a, b)); },
            [&](Val x, bool is_row) {
              x = ir_.CreateBitCast(x, shorts_);
              if (is_row) return odd ? ir_.CreateLShr(x, 8) : ir_.CreateAnd(x, 0xff);
              return ir_.CreateAShr(odd ? x : ir_.CreateShl(x, 8), 8);
            });
        f_.forget_memory();
      }
    }
    keep(totals);
  }

  // The rows' codes are moved down by 128, and a row of -128 gives what that takes away.
  void add_signed() {
    const auto dot = [&](Val sum, Val a, Val b) {
      return arm(intrinsic::aarch64_neon_sdot, sum, a, b);
    };
    const Val least = llvm::ConstantInt::getSigned(bytes_, -128);
    add_words(dot, [&](Val x, bool is_row) {
      return is_row ? ir_.CreateXor(ir_.CreateBitCast(x, bytes_), least) : x;
    });
    for (int64_t v = 0; v < vectors(); ++v) {
      Val lost = llvm::Constant::getNullValue(words_);
      for (int step = 0; step < steps_; ++step) lost = dot(lost, least, column(v, step));
      for (int64_t i = v; i < std::ssize(sums_); i += vectors())
        sums_[i].set(f_.sub(sums_[i].get(), lost));
    }
  }

  void multiply(Totals& totals, int step, Product product, Prepare prepare = nullptr) {
    std::vector<Val> left(rows_.size()), right(vectors());
    const auto prepared = [&](Val x, bool is_row) { return prepare ? prepare(x, is_row) : x; };
    for_each_tile_place(std::ssize(rows_), vectors(), [&](int64_t r, int64_t v) {
      if (right[v] == nullptr) right[v] = prepared(column(v, step), false);
      if (left[r] == nullptr) left[r] = prepared(row(r, step), true);
      Val& total = totals[r * vectors() + v];
      total = product(total, left[r], right[v]);
      if (f_.target.integer_dot == IntegerDot::Pairs) total = f_.pinned(total);
    });
  }

  int64_t vectors() const { return quarters_ > 0 ? quarters_ : 2 * std::ssize(panels_); }

  Val row(int64_t r, int step) {
    if (quarters_ > 0)
      return repeated_pair(f_, DType::I32, f_.advance(rows_[r], 2 * kWordDepth * step),
                           2 * kWordDepth);
    return f_.splat(f_.load(ir_.getInt32Ty(), f_.advance(rows_[r], kWordDepth * step)),
                    f_.target.lanes(DType::I32));
  }

  Val column(int64_t v, int step) {
    const int64_t row_bytes = f_.target.panel_bytes();
    if (quarters_ == 0)
      return f_.load(bytes_,
                     f_.advance(panels_[v / 2], step * row_bytes + v % 2 * f_.target.vector_bytes));
    const Val words =
        zipped_rows(f_, DType::I32, quarters_, v, [&](int row, int64_t first, int width) {
          return f_.load(f_.vector(DType::I32, width),
                         f_.advance(panels_[0], (2 * step + row) * row_bytes + kWordDepth * first));
        });
    return ir_.CreateBitCast(words, bytes_);
  }

  Totals current() const {
    Totals totals;
    for (const Variable& sum : sums_) totals.push_back(sum.get());
    return totals;
  }
  void keep(const Totals& totals) const {
    for (size_t i = 0; i < totals.size(); ++i) sums_[i].set(totals[i]);
  }

  Val plus(Val total, Val more) { return total == nullptr ? more : f_.add(total, more); }
  Val widened(Val shorts) { return x86(kShortPairs, {shorts, llvm::ConstantInt::get(shorts_, 1)}); }

  // The sums of neighbouring products, each of which fits 16 bits.
  Val short_pairs(Val a, Val b) {
    if (f_.target.integer_dot == IntegerDot::Pairs) return x86(kShortPairs, {a, b});
    const Val both = ir_.CreateBitCast(f_.mul(a, b), words_);
    return f_.add(ir_.CreateAShr(both, 16), ir_.CreateAShr(ir_.CreateShl(both, 16), 16));
  }

  // LLVM's versions differ in the element types that these take.
  Val x86(const BySize& ids, std::vector<Val> operands) {
    const intrinsic::ID id = ids[std::countr_zero<uint32_t>(f_.target.vector_bytes / 16)];
    llvm::FunctionType* type = intrinsic::getType(ir_.getContext(), id);
    for (unsigned i = 0; i < operands.size(); ++i)
      operands[i] = ir_.CreateBitCast(operands[i], type->getParamType(i));
    return ir_.CreateIntrinsic(type->getReturnType(), id, operands);
  }
  Val arm(intrinsic::ID id, Val sum, Val a, Val b) {
    return ir_.CreateIntrinsic(words_, id, {sum, ir_.CreateBitCast(a, bytes_), b});
  }

  FunctionBuilder& f_;
  llvm::IRBuilder<>& ir_;
  std::span<const Val> rows_, panels_;
  std::span<const Variable> sums_;
  int quarters_, steps_;
  llvm::Type *bytes_, *shorts_, *words_;
};

}  // namespace

void add_integer_run(FunctionBuilder& f, std::span<const Val> rows, std::span<const Val> panels,
                     int quarters, Val bounds, std::span<const Variable> sums) {
  Run(f, rows, panels, quarters, sums).add(bounds);
}

}  // namespace glow::cpu
