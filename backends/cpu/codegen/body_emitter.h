#pragma once

#include <ostream>

#include "backends/cpu/codegen/function_builder.h"
#include "backends/cpu/codegen/functions.h"

namespace glow::cpu {

// Emits a body's instructions, each where it is first needed. Those that change along the vector
// loop become vectors, and the others stay scalar.
class BodyEmitter {
 public:
  // The values that exist at one place in the code. A copy is taken on the way into a loop.
  struct Point {
    std::vector<Val> values;  // A vector loop's variable holds its first lane.
    int width = 1;
  };

  // `bindings` is the offset of the Bindings among the function's arguments.
  BodyEmitter(FunctionBuilder& f, const BodySpec& spec, bool inner_vectors, size_t bindings);

  Point start(int width) const { return {std::vector<Val>(body.size()), width}; }
  // A number of the body, which may stand for a parameter.
  Val number(int64_t value);
  Val value(Point& point, InstrId id);
  Val vector(Point& point, InstrId id) { return f_.splat(value(point, id), point.width); }
  bool is_vector(InstrId id) const { return varies_[id]; }
  // Emits whatever needs no more than the variables, sums and reductions that the point has.
  void emit_available(Point& point);
  void store(Point& point, const Store& store);
  // The address of the first lane, for an index of variables alone.
  Val pointer(Point& point, int32_t slot, const Index& index, DType dtype) {
    return f_.ir.CreateGEP(f_.memory_type(dtype), slots_[slot], split(point, index).uniform);
  }
  // Runs an epilogue on a vector of sums.
  void finish(Point point, Val row, Val column, Val sums);

  // With its maths expanded.
  const Body body;

 private:
  // uniform + lane * step + scattered[lane]
  struct Address {
    Val uniform = nullptr;
    int64_t step = 0;
    Val scattered = nullptr;
  };

  // A term of an index whose lanes are, as a rule, the neighbouring elements that `list` loads.
  struct ListedTerm {
    Index::Term term;
    InstrId list = kNoInstr;
  };

  // If it is the only term that scatters the lanes.
  std::optional<ListedTerm> listed_term(const Index& index) const;
  Val compute(Point& point, InstrId id);
  // A scalar in the type of `index`, which may be a vector.
  Val like_index(Val index, Val scalar);
  // Whether the lanes that pass are one stretch; and its first lane, which may lie outside.
  bool tests_stretch(InstrId test) const;
  Val stretch_start(Point& point, InstrId test, Val extent);
  Val within(Point& point, InstrId test, Val extent);
  // Whether a test of neighbouring positions lets a Select choose any lane of this load, if nothing
  // else uses it. Otherwise null.
  Val is_wanted(Point& point, InstrId load);
  Val load(Point& point, InstrId id);
  Val strided_load(Val pointer, llvm::Type* element, int64_t step, int width);
  Address split(Point& point, const Index& index);
  Val whole(Point& point, const Index& index, bool as_vector);
  Val lane_pointer(Val pointer, llvm::Type* element, int64_t step, int lane);

  FunctionBuilder& f_;
  InstrId vector_variable_;
  std::vector<bool> varies_;
  llvm::Type* index_type_;
  std::vector<Val> slots_;
  Val parameters_;
};

std::ostream& operator<<(std::ostream& out, const BodySpec& spec);

}  // namespace glow::cpu
