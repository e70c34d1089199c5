// The dynamically quantized LSTM and GRU.
#include "torch_glow/aten/layers.h"
#include "torch_glow/aten/packed.h"
#include "torch_glow/aten/recurrence.h"
#include "torch_glow/ir/composites.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

constexpr int64_t kMostSteps = 1024;

Value tanh(Value x) { return apply(ScalarOp::Tanh, x); }

// The next h, and for an LSTM the next c, from the input's and the state's shares of the gates.
std::vector<Value> next_states(op::Cell cell, Value input, Value hidden,
                               const std::vector<Value>& states) {
  const int64_t width = states[0].extent(1);
  const auto part = [&](Value shares, int64_t i) { return slice(shares, 1, i * width, width); };
  if (cell == op::Cell::Lstm) {
    const Value gates = input + hidden;
    const Value c =
        sigmoid(part(gates, 1)) * states[1] + sigmoid(part(gates, 0)) * tanh(part(gates, 2));
    return {sigmoid(part(gates, 3)) * tanh(c), c};
  }
  const auto gate = [&](int64_t i) { return sigmoid(part(input, i) + part(hidden, i)); };
  const Value candidate = tanh(part(input, 2) + gate(0) * part(hidden, 2));
  return {(states[0] - candidate) * gate(1) + candidate};
}

// Each step quantizes the state over its own range, which a Recurrence cannot say.
Value unrolled(op::Cell cell, const Site& packed, Value shares, Value first, bool backwards) {
  const int64_t length = shares.extent(0);
  std::vector<Value> states;
  std::vector<std::vector<Value>> steps(state_count(cell), std::vector<Value>(length));
  for (int64_t i = 0; i < state_count(cell); ++i) states.push_back(select(first, 1, i));
  for (int64_t step = 0; step < length; ++step) {
    const int64_t time = backwards ? length - 1 - step : step;
    const Value hidden =
        dynamic_linear(packed.record("hidden"), states[0], packed.flag("reduce_range"));
    states = next_states(cell, select(shares, 0, time), hidden, states);
    for (size_t i = 0; i < states.size(); ++i) steps[i][time] = states[i];
  }
  // What is not finite stays so to the last step.
  require_finite_range(states[0]);
  std::vector<Value> sequences;
  for (const std::vector<Value>& sequence : steps) sequences.push_back(stack(sequence, 0));
  return stack(sequences, 2);
}

Returns layers(const Site& call) {
  const op::Cell cell = cell_of(call);
  const std::vector<Site> passes = call.records("params");
  std::vector<Ref> tensors = call.tensors("hx");
  tensors.push_back(call.self());
  decline_unless(expect_same_dtype(tensors) == DType::F32, "expected float32");
  decline_unless(std::ssize(passes) == pass_count(call),
                 "expected weights for each layer and direction");
  return recurrent_layers(call, [&](int64_t index, Value x, Value first, bool backwards) {
    const Site& packed = passes[index];
    const Site hidden = packed.record("hidden");
    const Ref weights = hidden.tensor("weight");
    const int64_t rows = gate_count(cell) * first.extent(2);
    const Value shares = dynamic_linear(packed.record("input"), x, packed.flag("reduce_range"));
    decline_unless(weights.shape() == Shape{rows, first.extent(2)} &&
                       shares.shape() == Shape{x.extent(0), first.extent(0), rows},
                   "the weights do not suit the input and the state");
    if (weights.dtype() == DType::F16) {
      return recur(cell, shares, weights.computed(),
                   channel_vector(hidden.optional_tensor("bias"), rows), first, backwards);
    }
    decline_unless(x.extent(0) * pass_count(call) <= kMostSteps, "it has over ", kMostSteps,
                   " steps in all its layers");
    require_finite_range(x);
    return unrolled(cell, packed, shares, first, backwards);
  });
}

}  // namespace

void add_quantized_recurrent_rules(Rules& rules) {
  rules.add("quantized_lstm quantized_gru", "input", layers);
}

}  // namespace glow::aten
