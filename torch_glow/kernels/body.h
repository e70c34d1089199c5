// The scalar IR: what a kernel computes at one point of its loops.
#pragma once

#include <array>
#include <compare>
#include <functional>
#include <iosfwd>
#include <vector>

#include "torch_glow/ir/scalar_op.h"
#include "torch_glow/ir/types.h"

namespace glow {

using InstrId = int32_t;
inline constexpr InstrId kNoInstr = -1;

// offset + the sum of coefficient * value, over I64 instructions in ascending order.
struct Index {
  struct Term {
    InstrId value = kNoInstr;
    int64_t coefficient = 0;
    auto operator<=>(const Term&) const = default;
  };
  int64_t offset = 0;
  std::vector<Term> terms;

  static Index of(InstrId value) { return {0, {{value, 1}}}; }
  int64_t coefficient(InstrId value) const;
  auto operator<=>(const Index&) const = default;
};

Index operator+(const Index& a, const Index& b);
Index operator*(Index index, int64_t factor);
inline Index operator+(Index index, int64_t offset) {
  index.offset += offset;
  return index;
}

struct Instr {
  enum class Kind : uint8_t {
    Variable,  // A loop counter, told from the others by `number`.
    Constant,  // The Literal whose bits are `number`.
    Position,  // `index`, as a value.
    Quotient,  // `index` / `number`; the index is not negative.
    Within,    // 0 <= `index` < `number`.
    Load,    // Element `index` of `slot`. If operand 0 is there and false: any value, and no read.
    Apply,   // `op` of the operands.
    Reduce,  // Operand 0 folded with `op` over the inner loops.
    Sum,     // The contraction's result at this point, in an epilogue.
  };

  Kind kind = Kind::Constant;
  DType dtype = DType::I64;
  ScalarOp op = ScalarOp::Cast;
  std::array<InstrId, 3> operands{kNoInstr, kNoInstr, kNoInstr};
  Index index;
  int64_t number = 0;
  int32_t slot = -1;

  bool is_apply(ScalarOp which) const { return kind == Kind::Apply && op == which; }
  // Calls `visit` with a reference to each instruction that `instr` reads.
  template <typename Self, typename Visit>
  static void for_each_use(Self& instr, Visit visit) {
    for (auto& operand : instr.operands) {
      if (operand != kNoInstr) visit(operand);
    }
    for (auto& term : instr.index.terms) visit(term.value);
  }
  auto operator<=>(const Instr&) const = default;
};

struct Store {
  int32_t slot = -1;
  Index index;
  InstrId value = kNoInstr;
};

struct Loop {
  InstrId variable = kNoInstr;
  int64_t extent = 0;
};

// Each point of the outer loops is independent of the others, and no store overlaps a load, so a
// point may be computed twice. A value is computed once per point of the outer loops, unless it
// depends on an inner variable by another way than through a Reduce.
struct Body {
  std::vector<Loop> outer, inner;  // Outermost first.
  std::vector<Instr> instrs;       // Every operand before its user.
  std::vector<Store> stores;

  const Instr& operator[](InstrId id) const { return instrs[id]; }
  InstrId size() const { return static_cast<InstrId>(instrs.size()); }
};

int64_t trip_count(const std::vector<Loop>& loops);

// For each instruction, whether its value changes with any of these loops' variables. A Sum changes
// with all of them, and a Reduce with no inner one.
std::vector<bool> varies_with(const Body& body, const std::vector<Loop>& loops);

// Whether an index has only loop variables in it.
bool is_affine(const Body& body, const Index& index);

// Roughly how many simple instructions it takes.
int cost(const Instr& instr);
int64_t cost(const Body& body);

// The greatest magnitude of any partial sum of the body's indices, or of what they are tested
// against.
int64_t index_reach(const Body& body);

void for_each_index(Body& body, const std::function<void(Index&)>& visit);

// Copies a body in order. `emit` appends what replaces an instruction, whose uses have been
// renumbered, and returns the result, or kNoInstr for one that nothing kept will use.
Body rebuild(const Body& body,
             const std::function<InstrId(Body& into, InstrId old, Instr instr)>& emit);
InstrId append(Body& body, Instr instr);
Body without_dead_instrs(const Body& body);

// The text holds everything that tells two bodies apart.
std::ostream& operator<<(std::ostream& out, const Body& body);

}  // namespace glow
