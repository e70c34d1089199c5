// The weights of PyTorch's packed objects. Such an object is a Record with some of these fields:
//   weight        [outputs, inputs, window...] of I8, or of F16. For a table, its rows of bytes.
//   scale         F32, for each output.
//   zero_point    I32, for each output. Absent if all are 0.
//   bias          F32, for each output. May be absent.
//   qnnpack       Whether that engine packed it, and so will run it.
//   stride, padding, dilation, groups, transposed: of a convolution, with two axes or three.
//   bits          Of a table's codes.
//   input, hidden, reduce_range: of a recurrent layer, its two linear layers and their argument.
#pragma once

#include "torch_glow/aten/quantization.h"

namespace glow::aten {

// The F32 sums of a MatMul or a Conv of `x` with the packed weights, and what goes with them. All
// broadcast against the sums.
struct PackedProduct {
  Value sums;
  Value scale;  // The operand's times the weights'.
  std::optional<Value> bias;
};

PackedProduct packed_linear(const Site& packed, const Quantized& x);
PackedProduct packed_conv(const Site& packed, const Quantized& x);

// x weight^T + bias for an F32 `x`. Unless the weights are F16, `x` is first quantized over its own
// range, to 7 bits if `reduce_range`. A range that is not finite gives results that are not.
Value dynamic_linear(const Site& packed, Value x, bool reduce_range);

// Leaves the call to PyTorch if the least or the greatest element is not finite.
void require_finite_range(Value x);

}  // namespace glow::aten
