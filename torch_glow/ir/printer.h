#pragma once

#include <iosfwd>
#include <string>
#include <string_view>

#include "torch_glow/ir/graph.h"

namespace glow {

// The text holds everything that tells two values apart, so it also serves as a cache key.
std::string to_string(const Op& op);
std::ostream& operator<<(std::ostream& out, const Graph& graph);
std::string to_string(Literal value, DType dtype);

// Whether TORCH_GLOW_DUMP, a comma-separated list, names this stage or "all".
bool should_dump(std::string_view stage);
// Writes a stage's text to standard error under a heading.
void dump(std::string_view stage, std::string_view contents);

}  // namespace glow
