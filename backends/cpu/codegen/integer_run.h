#pragma once

#include <span>

#include "backends/cpu/codegen/function_builder.h"

namespace glow::cpu {

// Adds the products of one run of `kRunDepth` codes to a tile's I32 sums, which are two vectors for
// each row and panel, or one for each of the `quarters`, as in TileSpec. `rows` and `panels` point
// at the run, and `bounds` is as in TileArguments.
void add_integer_run(FunctionBuilder& f, std::span<const Val> rows, std::span<const Val> panels,
                     int quarters, Val bounds, std::span<const Variable> sums);

}  // namespace glow::cpu
