// Builds the scalar bodies that anchors are computed with.
#pragma once

#include <functional>

#include "backends/cuda/codegen/kernels.h"
#include "torch_glow/kernels/body_builder.h"

namespace glow::cuda {

// An axis of extent 1 broadcasts.
InstrId load(BodyBuilder& builder, const Access& tensor, const Coordinates& at,
             InstrId guard = kNoInstr);
void store(BodyBuilder& builder, const Access& tensor, const Coordinates& at, InstrId value);
Access dense(int32_t slot, TensorType type);

// Gives an operand's element by batch, row and depth, or 0 where the guard is false.
using Element = std::function<InstrId(BodyBuilder&, const Index& batch, const Index& row,
                                      const Index& depth, InstrId guard)>;

// The last two axes are the row and the depth, or the reverse; the others broadcast to `batch`.
Element matrix_element(const Access& tensor, const Shape& batch, bool transposed = false);

// Its depths go on to a multiple of `padding`.
Reader make_reader(const Element& element, int64_t batches, int64_t rows, int64_t depth,
                   int64_t padding = 1);

// The epilogue that stores each sum in a matrix.
Body storing_epilogue(const Access& matrix);

// An epilogue as a body of its own, in which `sum` computes the Sum at a row and a column.
Body with_sum(const Body& epilogue,
              const std::function<InstrId(BodyBuilder&, const Index&, const Index&)>& sum);
// The same, with the sums read from a dense matrix.
Body with_stored_sums(const Body& epilogue, int32_t slot, DType dtype);

}  // namespace glow::cuda
