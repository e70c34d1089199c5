// A panel that is partly empty is multiplied two of its rows at a time. A vector then holds a
// quarter of the panel's columns with both their elements, and meets two neighbours from a row of
// A. So no lane of a full quarter is wasted, and each broadcast serves twice as many products.
#pragma once

#include <span>

#include "backends/cpu/codegen/function_builder.h"

namespace glow::cpu {

// Gives `width` columns of the first or the second row.
using PanelReader = llvm::function_ref<Val(int row, int64_t column, int width)>;

// Vector `v` of the `quarters` that two rows make.
Val zipped_rows(FunctionBuilder& f, DType dtype, int quarters, int64_t v, PanelReader read);
// Two elements, or one and a zero, in every two lanes. `bytes` is how much of them to read.
Val repeated_pair(FunctionBuilder& f, DType dtype, Val place, int64_t bytes);
// From one row's sums of such vectors, those of its columns: a vector, half of one, or both.
std::vector<Val> column_sums(FunctionBuilder& f, DType dtype, std::span<const Variable> sums);

}  // namespace glow::cpu
