// LSTM, GRU and plain RNN layers, and their cells.
#include "torch_glow/aten/layers.h"
#include "torch_glow/aten/movement.h"
#include "torch_glow/aten/rules.h"

namespace glow::aten {
namespace {

op::Cell cell_of(const Site& call) {
  if (call.op().starts_with("lstm")) return op::Cell::Lstm;
  if (call.op().starts_with("gru")) return op::Cell::Gru;
  return call.op().starts_with("rnn_relu") ? op::Cell::Relu : op::Cell::Tanh;
}

// The first states, stacked along a new axis before the last.
Value first_states(const Site& call, int64_t rank) {
  std::vector<Value> states;
  for (Ref state : call.tensors("hx")) {
    decline_unless(state.rank() == rank, "expected states of rank ", rank);
    states.push_back(state.computed());
  }
  decline_unless(std::ssize(states) == state_count(cell_of(call)), "the number of states is wrong");
  return stack(states, rank - 1);
}

DType layer_dtype(const Site& call) {
  std::vector<Ref> tensors = call.other_tensors();
  tensors.push_back(call.self());
  decline_unless(!call.self().empty(), "the input is empty");
  return expect_float(expect_same_dtype(tensors));
}

struct Weights {
  Ref input, hidden;
  std::optional<Ref> input_bias, hidden_bias;
};

// [T, B, features] and [B, states, H] -> every step's states, [T, B, states, H].
Value run(op::Cell cell, Value x, const Weights& weights, Value first, bool backwards) {
  const int64_t gates = gate_count(cell), width = first.extent(2);
  decline_unless(weights.hidden.shape() == Shape{gates * width, width} &&
                     weights.input.shape() == Shape{gates * width, x.extent(2)},
                 "the weights do not suit the input and the state");
  Builder& builder = *x.builder;
  const Value shares = regroup(linear(x, weights.input, weights.input_bias), 2, 1, {gates, width});
  const Value bias = channel_vector(weights.hidden_bias, gates * width)
                         .value_or(builder.fill(0.0, first.dtype(), {gates * width}));
  const Value states =
      builder.add(op::Recurrence{cell}, {backwards ? flip(shares, 0) : shares,
                                         reshape(weights.hidden.computed(), {gates, width, width}),
                                         reshape(bias, {gates, width}), first});
  return backwards ? flip(states, 0) : states;
}

Returns layers(const Site& call) {
  const op::Cell cell = cell_of(call);
  const DType dtype = layer_dtype(call);
  const int64_t depth = call.integer("num_layers"), directions = call.flag("bidirectional") ? 2 : 1;
  const bool biased = call.flag("has_biases"), batch_first = call.flag("batch_first");
  decline_unless(!call.flag("train") || call.real("dropout") == 0 || depth == 1,
                 "it draws random numbers");
  const std::vector<Ref> parameters = call.tensors("params");
  const int64_t each = biased ? 4 : 2;
  decline_unless(std::ssize(parameters) == depth * directions * each,
                 "projections are not supported");
  const Value first = first_states(call, 3);
  decline_unless(call.self().rank() == 3 && first.extent(0) == depth * directions,
                 "expected an input of rank 3 and a state for each layer and direction");

  Value x = batch_first ? transpose(call.self().value(), 0, 1) : call.self().value();
  std::vector<Value> last;
  for (int64_t layer = 0; layer < depth; ++layer) {
    std::vector<Value> outputs;
    for (int64_t direction = 0; direction < directions; ++direction) {
      const int64_t index = layer * directions + direction;
      const Ref* own = &parameters[index * each];
      const Weights weights =
          biased ? Weights{own[0], own[1], own[2], own[3]} : Weights{own[0], own[1]};
      const Value states = run(cell, x, weights, select(first, 0, index), direction == 1);
      outputs.push_back(select(states, 2, 0));
      last.push_back(select(states, 0, direction == 1 ? 0 : states.extent(0) - 1));
    }
    x = cast(concat(outputs, 2), dtype);
  }
  if (batch_first) x = transpose(x, 0, 1);
  const Ref output =
      call.fresh(x, dtype, dense_strides(x.shape(), batch_first ? Axes{1, 0, 2} : all_axes(3)));
  const auto state = [&](int64_t which) {
    return call.fresh(select(stack(last, 0), 2, which), dtype);
  };
  return cell == op::Cell::Lstm ? Returns{output, state(0), state(1)} : Returns{output, state(0)};
}

Returns one_step(const Site& call) {
  const op::Cell cell = cell_of(call);
  const DType dtype = layer_dtype(call);
  decline_unless(call.self().rank() == 2, "the input is no matrix");
  const Weights weights{call.tensor("w_ih"), call.tensor("w_hh"), call.optional_tensor("b_ih"),
                        call.optional_tensor("b_hh")};
  const Value states =
      run(cell, unsqueeze(call.self().value(), 0), weights, first_states(call, 2), false);
  const auto state = [&](int64_t which) {
    return call.fresh(select(select(states, 2, which), 0, 0), dtype);
  };
  return cell == op::Cell::Lstm ? Returns{state(0), state(1)} : Returns{state(0)};
}

}  // namespace

void add_recurrent_rules(Rules& rules) {
  rules.add("lstm gru rnn_tanh rnn_relu", "input", layers);
  rules.add("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", "default", one_step);
}

}  // namespace glow::aten
