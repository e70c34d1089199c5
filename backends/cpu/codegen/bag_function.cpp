#include "backends/cpu/codegen/bag_function.h"

#include <llvm/Analysis/VectorUtils.h>

#include <array>
#include <utility>

#include "backends/cpu/codegen/checked_index.h"
#include "backends/cpu/codegen/primitives.h"
#include "torch_glow/ir/error.h"
#include "torch_glow/ir/numbers.h"
#include "torch_glow/ir/printer.h"

namespace glow::cpu {
namespace {

using enum DType;

// Rows are fetched ahead, since they lie anywhere in a large table.
constexpr int64_t kRowsAhead = 16, kLineBytes = 64;

class BagGenerator {
 public:
  BagGenerator(FunctionBuilder& f, const BagSpec& spec)
      : f_(f),
        spec_(spec),
        sum_(spec.sum),
        per_byte_(sum_.narrow ? 2 : 1),
        total_(compute_type(sum_.dtype)) {}

  void generate() {
    const int64_t entries =
        is_float(spec_.table) ? spec_.row_length : sum_.code_bytes(spec_.row_length);
    // The sums leave half of the registers free.
    const int64_t block = f_.target.vector_registers / 2 * f_.target.lanes(total_) / per_byte_,
                  whole = entries / block * block;
    const Val count = integer(offsetof(BagArguments, place_count));
    const Val last_bag = f_.sub(integer(offsetof(BagArguments, bag_count)), f_.number(1));
    const auto start_of = [&](Val bag) {
      return clamped(element(offsetof(BagArguments, starts), I64, f_.min(bag, last_bag)), count);
    };
    f_.loop(integer(offsetof(BagArguments, begin)), integer(offsetof(BagArguments, end)), 1,
            [&](Val bag) {
              const Val first = start_of(bag);
              const Val limit = f_.ir.CreateSelect(f_.ir.CreateICmpEQ(bag, last_bag), count,
                                                   start_of(f_.add(bag, f_.number(1))));
              const auto sum_block = [&](Val entry, int64_t size) {
                const Val at = f_.mul(f_.add(f_.mul(bag, f_.number(entries)), entry),
                                      f_.number(per_byte_ * size_of(sum_.dtype)));
                store_sums(first, limit, entry, static_cast<int>(size),
                           f_.advance(f_.pointer_argument(offsetof(BagArguments, result)), at));
              };
              if (whole > 0)
                f_.loop(f_.number(0), f_.number(whole), block,
                        [&](Val entry) { sum_block(entry, block); });
              if (whole < entries) sum_block(f_.number(whole), entries - whole);
            });
  }

 private:
  Val integer(size_t argument) { return f_.integer_argument(argument); }

  Val element(size_t argument, DType dtype, Val i) {
    return f_.load(f_.type(dtype),
                   f_.ir.CreateGEP(f_.type(dtype), f_.pointer_argument(argument), i));
  }

  // A negative number counts as a large one.
  Val clamped(Val x, Val most) { return f_.ir.CreateSelect(f_.ir.CreateICmpULT(x, most), x, most); }

  Val place_at(Val i) { return element(offsetof(BagArguments, places), I64, i); }

  Val row_at(Val place) {
    return f_.advance(f_.pointer_argument(offsetof(BagArguments, table)),
                      f_.mul(place, integer(offsetof(BagArguments, row_stride))));
  }

  // The row's scale and bias, as the two lanes of a vector.
  Val numbers(Val row, Val i) {
    const DType stored = sum_.narrow ? F16 : F32;
    const Val bytes = f_.load(f_.vector(U8, static_cast<int>(2 * sum_.number_bytes())),
                              f_.advance(row, sum_.code_bytes(spec_.row_length)));
    Val pair = emit_cast(f_, f_.ir.CreateBitCast(bytes, f_.vector(stored, 2)), stored, F32);
    if (!sum_.narrow && sum_.rounds) {
      const auto bound = [&](ScalarOp op, double limit) {
        const Val limits = llvm::ConstantFP::get(pair->getType(), limit);
        return emit_primitive(f_, op, std::array{pair, limits}, F32, F32);
      };
      if (sum_.clips) {
        pair = bound(ScalarOp::Max, -kGreatestF16);
        pair = bound(ScalarOp::Min, kGreatestF16);
      }
      pair = emit_cast(f_, emit_cast(f_, pair, F32, F16), F16, F32);
    }
    if (!spec_.weighted) return pair;
    return f_.ir.CreateFMul(pair, f_.splat(element(offsetof(BagArguments, weights), F32, i), 2));
  }

  void prefetch(Val i, Val entry, int size) {
    const Val last = f_.sub(integer(offsetof(BagArguments, place_count)), f_.number(1));
    // A prefetch may go anywhere, so its place is not checked.
    const Val place = place_at(f_.min(f_.add(i, f_.number(kRowsAhead)), last));
    const Val later = f_.ir.CreateGEP(f_.type(spec_.table), row_at(place), entry);
    const int64_t bytes =
        size * size_of(spec_.table) + (is_float(spec_.table) ? 0 : 2 * sum_.number_bytes());
    // Into the first-level cache: 20% faster on Zen 5 than into the second.
    for (int64_t line = 0; line < bytes; line += kLineBytes)
      f_.prefetch(f_.advance(later, line), 1);
  }

  void add_floats(const Variable& total, Val i, Val row, Val column, int width) {
    const Val stored =
        f_.load(f_.vector(spec_.table, width), f_.ir.CreateGEP(f_.type(spec_.table), row, column));
    const Val terms = emit_cast(f_, stored, spec_.table, total_);
    if (!spec_.weighted) return total.set(f_.ir.CreateFAdd(total.get(), terms));
    const Val weight = f_.splat(element(offsetof(BagArguments, weights), total_, i), width);
    total.set(emit_mul_add(f_, terms, weight, total.get()));
  }

  // Stores the sums of the columns that a row's `size` entries from `entry` hold, over the places
  // in a range.
  void store_sums(Val first, Val limit, Val entry, int size, Val into) {
    auto& ir = f_.ir;
    const int lanes = f_.target.lanes(total_);
    // For each vector of bytes, a total for each code in a byte.
    std::vector<std::vector<Variable>> totals(ceil_div(size, lanes));
    const auto width_at = [&](int at) { return std::min(lanes, size - at); };
    for (int at = 0; at < size; at += lanes) {
      for (int64_t part = 0; part < per_byte_; ++part)
        totals[at / lanes].push_back(f_.zeroed(f_.vector(total_, width_at(at))));
    }
    f_.loop(first, limit, 1, [&](Val i) {
      prefetch(i, entry, size);
      const Val row =
          row_at(emit_checked_index(f_, place_at(i), integer(offsetof(BagArguments, rows)),
                                    f_.pointer_argument(offsetof(BagArguments, strayed))));
      const Val pair = is_float(spec_.table) ? nullptr : numbers(row, i);
      for (int at = 0; at < size; at += lanes) {
        const int width = width_at(at);
        if (pair == nullptr) {
          add_floats(totals[at / lanes][0], i, row, f_.add(entry, f_.number(at)), width);
          continue;
        }
        const Val scale = f_.splat(ir.CreateExtractElement(pair, uint64_t{0}), width);
        const Val bias = f_.splat(ir.CreateExtractElement(pair, 1), width);
        const Val bytes =
            ir.CreateZExt(f_.load(f_.vector(U8, width), f_.advance(f_.advance(row, entry), at)),
                          f_.vector(I32, width));
        for (bool is_low = true; const Variable& total : totals[at / lanes]) {
          const Val codes = !sum_.narrow                   ? bytes
                            : std::exchange(is_low, false) ? ir.CreateAnd(bytes, 15)
                                                           : ir.CreateLShr(bytes, 4);
          const Val terms =
              emit_mul_add(f_, ir.CreateSIToFP(codes, f_.vector(F32, width)), scale, bias);
          total.set(ir.CreateFAdd(total.get(), terms));
        }
        // With all of a row's loads first, the totals would spill.
        f_.forget_memory();
      }
    });
    for (int at = 0; at < size; at += lanes) {
      const std::vector<Variable>& own = totals[at / lanes];
      const Val sums = sum_.narrow
                           ? ir.CreateShuffleVector(own[0].get(), own[1].get(),
                                                    llvm::createInterleaveMask(width_at(at), 2))
                           : own[0].get();
      f_.store(emit_cast(f_, sums, total_, sum_.dtype),
               f_.advance(into, at * per_byte_ * size_of(sum_.dtype)));
    }
  }

  FunctionBuilder& f_;
  const BagSpec& spec_;
  const op::BagSum& sum_;
  int64_t per_byte_;
  DType total_;
};

}  // namespace

Function<BagArguments> bag_function(Jit& jit, const BagSpec& spec) {
  const std::string key =
      text(to_string(Op(spec.sum)), ' ', spec.table, ' ', spec.row_length, ' ', spec.weighted);
  return Function<BagArguments>(
      jit.request(key, [spec](FunctionBuilder& f) { BagGenerator(f, spec).generate(); }));
}

}  // namespace glow::cpu
