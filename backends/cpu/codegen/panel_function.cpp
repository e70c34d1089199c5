#include <llvm/Analysis/VectorUtils.h>

#include "backends/cpu/codegen/function_builder.h"
#include "backends/cpu/codegen/functions.h"
#include "backends/cpu/codegen/primitives.h"
#include "torch_glow/ir/error.h"

namespace glow::cpu {
namespace {

// Transposes within each run of as many lanes as there are vectors.
std::vector<Val> transposed_runs(FunctionBuilder& f, std::vector<Val> vectors) {
  const int64_t side = std::ssize(vectors);
  for (int64_t done = 1; done < side; done *= 2) {
    std::vector<Val> zipped(side);
    for (int64_t i = 0; i < side; ++i)
      zipped[i] = emit_zip(f, vectors[i / 2], vectors[i / 2 + side / 2], side, i % 2);
    vectors = std::move(zipped);
  }
  return vectors;
}

// Shuffles are cheap within 16 bytes, and loads can put each 16 bytes in their place.
std::vector<Val> load_transposed(FunctionBuilder& f, DType dtype, DType result,
                                 const std::vector<Val>& columns, Val k) {
  const auto side = static_cast<int>(least_transposed_depth(result));
  std::vector<Val> vectors(side);
  for (int i = 0; i < side; ++i) {
    std::vector<Val> parts;
    for (size_t column = i; column < columns.size(); column += side)
      parts.push_back(
          f.load(f.vector(dtype, side), f.ir.CreateGEP(f.type(dtype), columns[column], k)));
    vectors[i] = emit_cast(f, parts.size() > 1 ? llvm::concatenateVectors(f.ir, parts) : parts[0],
                           dtype, result);
  }
  return transposed_runs(f, std::move(vectors));
}

// A whole vector of each column. That takes twice the shuffles, but reads each line once: BERT
// through the pass is 1 to 3% faster with AVX-512 on Zen 5.
std::vector<Val> load_square(FunctionBuilder& f, DType dtype, const std::vector<Val>& columns,
                             Val k) {
  const int lanes = f.target.lanes(dtype), side = static_cast<int>(least_transposed_depth(dtype));
  std::vector<Val> vectors;
  for (int first = 0; first < lanes; first += side) {
    std::vector<Val> loaded(side);
    for (int i = 0; i < side; ++i)
      loaded[i] =
          f.load(f.vector(dtype, lanes), f.ir.CreateGEP(f.type(dtype), columns[first + i], k));
    std::ranges::copy(transposed_runs(f, std::move(loaded)), std::back_inserter(vectors));
  }
  // Each round takes the even runs of 16 bytes from two vectors, and then the odd ones.
  for (int done = side; done < lanes; done *= 2) {
    std::vector<Val> mixed(lanes);
    for (int i = 0; i < lanes; ++i) {
      std::vector<int> picks(lanes);
      for (int lane = 0; lane < lanes; ++lane)
        picks[lane] = (lane / side * 2 + 2 * i / lanes) * side + lane % side;
      const int source = i % (lanes / 2) / side * 2 * side + i % side;
      mixed[i] = f.ir.CreateShuffleVector(vectors[source], vectors[source + side], picks);
    }
    vectors = std::move(mixed);
  }
  return vectors;
}

void generate_panel(FunctionBuilder& f, DType dtype, bool squares) {
  using Arguments = PanelArguments;
  const int lanes = f.target.lanes(dtype);
  const int64_t panel = f.target.panel(compute_type(dtype)),
                side = squares ? lanes : least_transposed_depth(dtype);
  const Val depth = f.integer_argument(offsetof(Arguments, depth));
  const Val last = f.sub(f.integer_argument(offsetof(Arguments, columns)), f.number(1));
  f.loop(f.number(0), f.number(panel), lanes, [&](Val first) {
    std::vector<Val> columns(lanes);
    for (int i = 0; i < lanes; ++i) {
      columns[i] = f.advance(f.pointer_argument(offsetof(Arguments, source)),
                             f.mul(f.min(f.add(first, f.number(i)), last),
                                   f.integer_argument(offsetof(Arguments, column_stride))));
    }
    f.loop(f.number(0), depth, side, [&](Val next) {
      const Val k = f.min(next, f.sub(depth, f.number(side)));
      const Val square =
          f.ir.CreateGEP(f.type(dtype), f.pointer_argument(offsetof(Arguments, panel)),
                         f.add(f.mul(k, f.number(panel)), first));
      for (int64_t i = 0; Val row : squares ? load_square(f, dtype, columns, k)
                                            : load_transposed(f, dtype, dtype, columns, k))
        f.store(row, f.advance(square, i++ * panel * size_of(dtype)));
    });
  });
}

void generate_panel_rows(FunctionBuilder& f, int64_t row_bytes) {
  using Arguments = PanelRowsArguments;
  const auto integer = [&](size_t offset) { return f.integer_argument(offset); };
  const Val depth = integer(offsetof(Arguments, depth));
  llvm::Type* row = f.vector(DType::U8, static_cast<int>(row_bytes));
  f.loop(f.number(0), depth, 1, [&](Val k) {
    const Val source = f.advance(f.pointer_argument(offsetof(Arguments, source)),
                                 f.mul(k, integer(offsetof(Arguments, row_stride))));
    f.loop(f.number(0), integer(offsetof(Arguments, panels)), 1, [&](Val panel) {
      f.store(f.load(row, f.ir.CreateGEP(row, source, panel)),
              f.ir.CreateGEP(row, f.pointer_argument(offsetof(Arguments, into)),
                             f.add(f.mul(panel, depth), k)));
    });
  });
}

// Processors that multiply pairs also have masked loads of 16 bits.
void generate_panel_pairs(FunctionBuilder& f) {
  using Arguments = PanelPairsArguments;
  auto& ir = f.ir;
  const auto integer = [&](size_t offset) { return f.integer_argument(offset); };
  const int lanes = f.target.lanes(DType::BF16);
  const Val rows = integer(offsetof(Arguments, rows)),
            stride = integer(offsetof(Arguments, row_stride)),
            columns = integer(offsetof(Arguments, columns));
  const Val whole = ir.CreateAnd(columns, f.number(-lanes));
  const Val panel_stride =
      f.mul(ir.CreateLShr(f.add(rows, f.number(1)), 1), f.number(f.target.panel_bytes()));
  llvm::Type* type = f.vector(DType::BF16, lanes);
  const Val zeros = llvm::Constant::getNullValue(type);
  const Val inside =
      ir.CreateICmpULT(f.lane_numbers(ir.getInt16Ty(), lanes),
                       f.splat(ir.CreateTrunc(f.sub(columns, whole), ir.getInt16Ty()), lanes));
  const auto copy_rows = [&](Val k, bool has_second) {
    const Val source = f.advance(f.pointer_argument(offsetof(Arguments, source)), f.mul(k, stride));
    const Variable into = f.variable(f.advance(f.pointer_argument(offsetof(Arguments, into)),
                                               f.mul(k, f.number(f.target.vector_bytes))));
    const auto copy = [&](Val column, bool masked) {
      const auto load = [&](Val row) {
        const Val place = ir.CreateGEP(f.type(DType::BF16), row, column);
        return masked ? ir.CreateMaskedLoad(type, place, llvm::Align(1), inside, zeros)
                      : f.load(type, place);
      };
      const Val first = load(source), second = has_second ? load(f.advance(source, stride)) : zeros;
      for (int64_t half : {0, 1})
        f.store(emit_zip(f, first, second, lanes, half),
                f.advance(into.get(), half * f.target.vector_bytes));
      into.set(f.advance(into.get(), panel_stride));
    };
    f.loop(f.number(0), whole, lanes, [&](Val column) { copy(column, false); });
    f.when(ir.CreateICmpNE(whole, columns), [&] { copy(whole, true); });
  };
  const Val even = ir.CreateAnd(rows, f.number(-2));
  f.loop(f.number(0), even, 2, [&](Val k) { copy_rows(k, true); });
  f.when(ir.CreateICmpNE(even, rows), [&] { copy_rows(even, false); });
}

void generate_transpose(FunctionBuilder& f, const TransposeSpec& spec) {
  using Arguments = TransposeArguments;
  auto& ir = f.ir;
  const auto integer = [&](size_t offset) { return f.integer_argument(offset); };
  const int lanes = f.target.lanes(DType::F32);
  const int64_t side = least_transposed_depth(DType::F32);
  const Val depth = integer(offsetof(Arguments, depth));
  const Val stride = integer(offsetof(Arguments, stride));
  llvm::Type* bits = f.vector(DType::I32, lanes);
  f.loop(f.number(0), integer(offsetof(Arguments, count)), lanes, [&](Val first) {
    const Val table =
        ir.CreateGEP(ir.getPtrTy(), f.pointer_argument(offsetof(Arguments, rows)), first);
    std::vector<Val> rows(lanes);
    for (int64_t i = 0; i < lanes; ++i) {
      rows[i] = f.advance(f.load(ir.getPtrTy(), f.advance(table, 8 * i)),
                          integer(offsetof(Arguments, offset)));
    }
    const auto lanes_of = [&](size_t argument) {
      return ir.CreateGEP(ir.getFloatTy(), f.pointer_argument(argument), first);
    };
    const Variable wild = f.zeroed(bits);
    f.loop(f.number(0), depth, side, [&](Val next) {
      const Val k = f.min(next, f.sub(depth, f.number(side)));
      Val line = f.advance(lanes_of(offsetof(Arguments, into)), f.mul(k, stride));
      for (Val vector : load_transposed(f, spec.dtype, DType::F32, rows, k)) {
        f.store(vector, std::exchange(line, f.advance(line, stride)));
        wild.set(ir.CreateOr(wild.get(), ir.CreateBitCast(ir.CreateFSub(vector, vector), bits)));
      }
    });
    if (spec.finds_wild) f.store(wild.get(), lanes_of(offsetof(Arguments, wild)));
  });
}

}  // namespace

Function<TransposeArguments> transpose_function(Jit& jit, const TransposeSpec& spec) {
  return Function<TransposeArguments>(
      jit.request(text("transpose ", spec.dtype, spec.finds_wild),
                  [spec](FunctionBuilder& f) { generate_transpose(f, spec); }));
}

Function<PanelArguments> panel_function(Jit& jit, DType dtype, bool squares) {
  return Function<PanelArguments>(
      jit.request(text("panel ", dtype, squares),
                  [=](FunctionBuilder& f) { generate_panel(f, dtype, squares); }));
}

Function<PanelPairsArguments> panel_pairs_function(Jit& jit) {
  return Function<PanelPairsArguments>(jit.request("panel pairs", generate_panel_pairs));
}

Function<PanelRowsArguments> panel_rows_function(Jit& jit, int64_t panel_row_bytes) {
  return Function<PanelRowsArguments>(
      jit.request(text("panel rows ", panel_row_bytes),
                  [=](FunctionBuilder& f) { generate_panel_rows(f, panel_row_bytes); }));
}

}  // namespace glow::cpu
