#include <llvm/Analysis/VectorUtils.h>

#include "backends/cpu/codegen/function_builder.h"
#include "backends/cpu/codegen/functions.h"
#include "backends/cpu/codegen/primitives.h"
#include "torch_glow/ir/error.h"

namespace glow::cpu {
namespace {

// Within each run of `side` elements, interleaves the first or second halves of `a` and `b`.
Val zip(FunctionBuilder& f, Val a, Val b, int lanes, int side, int half) {
  std::vector<int> picks(lanes);
  for (int lane = 0; lane < lanes; ++lane)
    picks[lane] = lane / side * side + (half * side + lane % side) / 2 + lane % 2 * lanes;
  return f.ir.CreateShuffleVector(a, b, picks);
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
  for (int done = 1; done < side; done *= 2) {
    std::vector<Val> zipped(side);
    for (int i = 0; i < side; ++i) {
      zipped[i] = zip(f, vectors[i / 2], vectors[i / 2 + side / 2],
                      static_cast<int>(columns.size()), side, i % 2);
    }
    vectors = std::move(zipped);
  }
  return vectors;
}

void generate_panel(FunctionBuilder& f, DType dtype) {
  using Arguments = PanelArguments;
  const int lanes = f.target.lanes(dtype);
  const int64_t panel = f.target.panel(compute_type(dtype)), side = least_transposed_depth(dtype);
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
      for (int64_t i = 0; Val row : load_transposed(f, dtype, dtype, columns, k))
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

Function<PanelArguments> panel_function(Jit& jit, DType dtype) {
  return Function<PanelArguments>(jit.request(
      text("panel ", dtype), [dtype](FunctionBuilder& f) { generate_panel(f, dtype); }));
}

Function<PanelRowsArguments> panel_rows_function(Jit& jit, int64_t panel_row_bytes) {
  return Function<PanelRowsArguments>(
      jit.request(text("panel rows ", panel_row_bytes),
                  [=](FunctionBuilder& f) { generate_panel_rows(f, panel_row_bytes); }));
}

}  // namespace glow::cpu
