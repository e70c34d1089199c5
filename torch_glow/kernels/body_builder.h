#pragma once

#include <map>
#include <optional>

#include "torch_glow/kernels/body.h"

namespace glow {

// One index per axis of a tensor.
using Coordinates = std::vector<Index>;

// Builds a Body. Equal instructions are made once, and index arithmetic is simplified from the
// ranges of the values in it.
class BodyBuilder {
 public:
  struct Range {
    int64_t low = 0, high = 0;  // Both included.
  };

  // A new counter from 0 to extent - 1. The caller puts it in a loop.
  Loop variable(int64_t extent);
  InstrId constant(Scalar value, DType dtype);
  InstrId literal(Literal value, DType dtype);
  InstrId position(const Index& index);
  InstrId apply(ScalarOp op, InstrId a, InstrId b = kNoInstr, InstrId c = kNoInstr);
  InstrId convert(ScalarOp op, InstrId a, DType dtype);
  InstrId load(int32_t slot, DType dtype, Index index, InstrId guard = kNoInstr);
  InstrId reduce(ScalarOp combine, InstrId operand);
  InstrId sum(DType dtype);
  void store(int32_t slot, Index index, InstrId value);

  // An I64 value forced into [0, extent), as an index.
  Index clamped(InstrId value, int64_t extent);
  // Rounds down.
  Index divide(const Index& index, int64_t divisor);
  // The place of a row-major position within a shape.
  Coordinates unflatten(const Index& position, const Shape& shape);

  Range range(Index index) const;
  // Whether 0 <= index < extent, if the ranges tell.
  std::optional<bool> known_within(const Index& index, int64_t extent) const;
  // The Bool that says all coordinates lie within the shape, or kNoInstr if they always do.
  InstrId within(const Coordinates& at, const Shape& shape);

  Body body;

 private:
  std::optional<Index> as_index(InstrId id) const;
  InstrId apply_to_indices(ScalarOp op, InstrId a, InstrId b);
  InstrId add(Instr instr, Range range);
  InstrId add(Instr instr) { return add(std::move(instr), Range{}); }

  std::map<Instr, InstrId> known_;
  std::vector<Range> ranges_;
};

// A primitive other than a Cast or a Bitcast, whose dtype follows from its operands in `body`.
Instr application(const Body& body, ScalarOp op, InstrId a, InstrId b, InstrId c);
// The sum of at[i] * strides[i].
Index dot(const Coordinates& at, const Strides& strides);
// The row-major position of a point of these loops.
Index flatten(const std::vector<Loop>& loops);

}  // namespace glow
