#include "backends/cpu/codegen/scatter_functions.h"

#include <array>

#include "backends/cpu/codegen/checked_index.h"
#include "backends/cpu/codegen/primitives.h"
#include "torch_glow/ir/error.h"

namespace glow::cpu {
namespace {

using enum DType;

constexpr int kUnrolledUpdates = 4;

void emit_fold(FunctionBuilder& f, const FoldSpec& spec, Val to, Val from, int width) {
  const auto load = [&](DType dtype, Val place) {
    return f.load(width == 1 ? f.type(dtype) : f.vector(dtype, width), place);
  };
  Val value = emit_cast(f, load(spec.from, from), spec.from, spec.to);
  if (spec.combine)
    value =
        emit_primitive(f, *spec.combine, std::array{load(spec.to, to), value}, spec.to, spec.to);
  f.store(value, to);
}

// Each width takes as many whole steps as are left, since nothing may be folded twice.
void in_steps(FunctionBuilder& f, Val count, std::initializer_list<int> widths,
              llvm::function_ref<void(Val, int)> emit) {
  Val done = f.number(0);
  for (const int width : widths) {
    const Val end = f.ir.CreateAnd(count, f.number(-width));
    f.loop(done, end, width, [&](Val i) { emit(i, width); });
    done = end;
  }
}

void generate_rows(FunctionBuilder& f, const FoldSpec& spec) {
  const auto at = [&](DType dtype, Val start, Val i) {
    return f.ir.CreateGEP(f.type(dtype), start, i);
  };
  const int lanes =
      f.target.vector_bytes / static_cast<int>(std::max(size_of(spec.from), size_of(spec.to)));
  const Val moves = f.pointer_argument(offsetof(RowFoldArguments, moves));
  f.loop(f.number(0), f.integer_argument(offsetof(RowFoldArguments, count)), 1, [&](Val row) {
    const auto start = [&](DType dtype, size_t base, int64_t member) {
      const Val move = f.advance(moves, f.mul(row, f.number(sizeof(Move))));
      return at(dtype, f.pointer_argument(base), f.read(f.type(I64), f.advance(move, member)));
    };
    const Val to = start(spec.to, offsetof(RowFoldArguments, to), offsetof(Move, to));
    const Val from = start(spec.from, offsetof(RowFoldArguments, from), offsetof(Move, from));
    in_steps(f, f.integer_argument(offsetof(RowFoldArguments, length)),
             {2 * lanes, std::clamp(lanes / 2, 2, 8), 1}, [&](Val i, int width) {
               emit_fold(f, spec, at(spec.to, to, i), at(spec.from, from, i), width);
             });
  });
}

void generate_elements(FunctionBuilder& f, const FoldSpec& spec, bool dense) {
  using Arguments = ElementFoldArguments;
  auto& ir = f.ir;
  struct Pointers {
    Val to, from, index;
  };
  const auto moved = [&](const Pointers& start, size_t loop, bool is_dense, Val i) -> Pointers {
    const auto by = [&](DType dtype, Val pointer, size_t member, int64_t dense_step) {
      const Val step = is_dense ? f.number(dense_step) : f.integer_argument(loop + member);
      return ir.CreateGEP(f.type(dtype), pointer, f.mul(i, step));
    };
    return {by(spec.to, start.to, offsetof(UpdateLoop, to), 0),
            by(spec.from, start.from, offsetof(UpdateLoop, from), 1),
            by(I64, start.index, offsetof(UpdateLoop, index), 1)};
  };
  const auto count_of = [&](size_t loop) {
    return f.integer_argument(loop + offsetof(UpdateLoop, count));
  };
  const Val extent = f.integer_argument(offsetof(Arguments, extent));
  const Val stride = dense ? f.number(1) : f.integer_argument(offsetof(Arguments, stride));
  const Pointers first{f.pointer_argument(offsetof(Arguments, to)),
                       f.pointer_argument(offsetof(Arguments, from)),
                       f.pointer_argument(offsetof(Arguments, indices))};
  const auto update = [&](const Pointers& at) {
    const Val place = emit_checked_index(f, f.read(f.type(I64), at.index), extent,
                                         f.pointer_argument(offsetof(Arguments, strayed)));
    emit_fold(f, spec, ir.CreateGEP(f.type(spec.to), at.to, f.mul(place, stride)), at.from, 1);
  };
  f.loop(f.number(0), count_of(offsetof(Arguments, outer)), 1, [&](Val line) {
    const Pointers start = moved(first, offsetof(Arguments, outer), false, line);
    in_steps(f, count_of(offsetof(Arguments, inner)), {dense ? kUnrolledUpdates : 2, 1},
             [&](Val i, int count) {
               for (int k = 0; k < count; ++k)
                 update(moved(start, offsetof(Arguments, inner), dense, f.add(i, f.number(k))));
             });
  });
}

// Bools are folded as their bytes.
FoldSpec in_bytes(FoldSpec spec) {
  if (spec.from == Bool) spec.from = spec.to = U8;
  return spec;
}

std::string key_of(const FoldSpec& spec) {
  return text(spec.from, ' ', spec.to, ' ', spec.combine ? info(*spec.combine).name : "set");
}

}  // namespace

Function<RowFoldArguments> row_fold_function(Jit& jit, const FoldSpec& spec) {
  return Function<RowFoldArguments>(
      jit.request(text("fold rows ", key_of(spec)),
                  [spec](FunctionBuilder& f) { generate_rows(f, in_bytes(spec)); }));
}

Function<ElementFoldArguments> element_fold_function(Jit& jit, const FoldSpec& spec, bool dense) {
  return Function<ElementFoldArguments>(
      jit.request(text("fold elements ", key_of(spec), dense),
                  [=](FunctionBuilder& f) { generate_elements(f, in_bytes(spec), dense); }));
}

}  // namespace glow::cpu
