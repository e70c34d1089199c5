// What the rules of float and of quantized recurrent layers share.
#pragma once

#include "torch_glow/aten/rules.h"

namespace glow::aten {

op::Cell cell_of(const Site& call);
// The layers times their directions.
int64_t pass_count(const Site& call);
// The first states, stacked along a new axis before the last.
Value first_states(const Site& call, int64_t rank);

// The input's share of the gates [T, B, gates * H], the recurrent weights [gates * H, H] with their
// bias, and the first states [B, states, H] -> every step's states, [T, B, states, H].
Value recur(op::Cell cell, Value shares, Value weights, std::optional<Value> bias, Value first,
            bool backwards);

// One layer in one direction, from its input [T, B, features] and first states to all its states.
using RecurrentPass = std::function<Value(int64_t index, Value x, Value first, bool backwards)>;
Returns recurrent_layers(const Site& call, const RecurrentPass& pass);

}  // namespace glow::aten
