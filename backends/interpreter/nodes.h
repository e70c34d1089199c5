// One function for each node kind that has operands. `type` is the result's.
#pragma once

#include <vector>

#include "backends/interpreter/array.h"
#include "torch_glow/ir/graph.h"

namespace glow::interpreter {

using Operands = std::vector<Array>;

// arithmetic.cpp
Array evaluate(const op::Map& map, const TensorType& type, const Operands& in);
Array evaluate(const op::Reduce& reduce, const TensorType& type, const Operands& in);
Array evaluate(const op::Scan& scan, const TensorType& type, const Operands& in);
Array evaluate(const op::ArgSort& sort, const TensorType& type, const Operands& in);

// movement.cpp
Array evaluate(const op::Reindex& reindex, const TensorType& type, const Operands& in);
Array evaluate(const op::Pad& pad, const TensorType& type, const Operands& in);
Array evaluate(const op::Concat& concat, const TensorType& type, const Operands& in);
Array evaluate(const op::Gather& gather, const TensorType& type, const Operands& in);
Array evaluate(const op::Scatter& scatter, const TensorType& type, const Operands& in);

// bags.cpp
Array evaluate(const op::BagSum& sum, const TensorType& type, const Operands& in);

// contractions.cpp
Array evaluate(const op::MatMul& matmul, const TensorType& type, const Operands& in);
Array evaluate(const op::Conv& conv, const TensorType& type, const Operands& in);
Array evaluate(const op::WeightGradient& gradient, const TensorType& type, const Operands& in);
Array evaluate(const op::Attention& attention, const TensorType& type, const Operands& in);
Array evaluate(const op::Recurrence& recurrence, const TensorType& type, const Operands& in);

}  // namespace glow::interpreter
