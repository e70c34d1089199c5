// LSTM, GRU and plain RNN layers, and their cells.
#include "torch_glow/aten/layers.h"
#include "torch_glow/aten/recurrence.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

DType cell_dtype(const Site& call) {
  std::vector<Ref> tensors = call.other_tensors();
  tensors.push_back(call.self());
  decline_unless(!call.self().empty(), "the input is empty");
  return expect_float(expect_same_dtype(tensors));
}

struct Weights {
  Ref input, hidden;
  std::optional<Ref> input_bias, hidden_bias;
};

Value run(op::Cell cell, Value x, const Weights& weights, Value first, bool backwards) {
  const int64_t rows = gate_count(cell) * first.extent(2);
  decline_unless(weights.hidden.shape() == Shape{rows, first.extent(2)} &&
                     weights.input.shape() == Shape{rows, x.extent(2)},
                 "the weights do not suit the input and the state");
  const Ref hidden = weights.hidden;
  return recur(cell, linear(x, weights.input, weights.input_bias),
               hidden.dtype() == DType::BF16 ? hidden.value() : hidden.computed(),
               channel_vector(weights.hidden_bias, rows), first, backwards);
}

Returns layers(const Site& call) {
  cell_dtype(call);
  const bool biased = call.flag("has_biases");
  const std::vector<Ref> parameters = call.tensors("params");
  const int64_t each = biased ? 4 : 2;
  decline_unless(std::ssize(parameters) == pass_count(call) * each,
                 "projections are not supported");
  return recurrent_layers(call, [&](int64_t index, Value x, Value first, bool backwards) {
    const Ref* own = &parameters[index * each];
    const Weights weights =
        biased ? Weights{own[0], own[1], own[2], own[3]} : Weights{own[0], own[1]};
    return run(cell_of(call), x, weights, first, backwards);
  });
}

Returns one_step(const Site& call) {
  const op::Cell cell = cell_of(call);
  const DType dtype = cell_dtype(call);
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
