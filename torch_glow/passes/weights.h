#pragma once

#include <vector>

#include "torch_glow/ir/builder.h"

namespace glow {

// One more than the greatest index of an Input.
int64_t input_count(const Graph& graph);

// For each node, the most changeable binding among the inputs that it depends on; Frozen if none.
std::vector<Binding> node_bindings(const Graph& graph);
// The same for a graph that has grown since.
void extend_bindings(const Graph& graph, std::vector<Binding>& bindings);

// The vector along axis 1, if the value is the same along every other axis.
std::optional<Value> channel_vector(Value value);

// Whether a matmul or a convolution had better copy its second operand into panels as it goes. A
// packed copy of an activation would pass through memory, and one of a live weight would have to be
// checked against every byte of it. A backend can do so for F32 and F64, and for a matmul that
// `multiplies_pairs`.
bool is_packed_as_it_goes(const Graph& graph, const std::vector<Binding>& bindings,
                          const Node& product);

}  // namespace glow
