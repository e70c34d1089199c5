#include "torch_glow/aten/recurrence.h"

#include "torch_glow/ir/movement.h"

namespace glow::aten {

op::Cell cell_of(const Site& call) {
  const auto names = [&](std::string_view cell) {
    return call.op().find(cell) != Site::Name::npos;
  };
  if (names("lstm")) return op::Cell::Lstm;
  if (names("gru")) return op::Cell::Gru;
  return names("relu") ? op::Cell::Relu : op::Cell::Tanh;
}

int64_t pass_count(const Site& call) {
  return call.integer("num_layers") * (call.flag("bidirectional") ? 2 : 1);
}

Value first_states(const Site& call, int64_t rank) {
  std::vector<Value> states;
  for (Ref state : call.tensors("hx")) {
    decline_unless(state.rank() == rank, "expected states of rank ", rank);
    states.push_back(state.computed());
  }
  decline_unless(std::ssize(states) == state_count(cell_of(call)), "the number of states is wrong");
  return stack(states, rank - 1);
}

Value recur(op::Cell cell, Value shares, Value weights, std::optional<Value> bias, Value first,
            bool backwards) {
  const int64_t gates = gate_count(cell), width = first.extent(2);
  Builder& builder = *shares.builder;
  shares = regroup(shares, 2, 1, {gates, width});
  const Value shift = bias ? *bias : builder.fill(0.0, first.dtype(), {gates * width});
  const Value states = builder.add(op::Recurrence{cell}, {backwards ? flip(shares, 0) : shares,
                                                          reshape(weights, {gates, width, width}),
                                                          reshape(shift, {gates, width}), first});
  return backwards ? flip(states, 0) : states;
}

Returns recurrent_layers(const Site& call, const RecurrentPass& pass) {
  const DType dtype = call.self().dtype();
  const int64_t depth = call.integer("num_layers"), directions = call.flag("bidirectional") ? 2 : 1;
  const bool batch_first = call.flag("batch_first");
  decline_unless(!call.flag("train") || call.real("dropout") == 0 || depth == 1,
                 "it draws random numbers");
  const Value first = first_states(call, 3);
  decline_unless(call.self().rank() == 3 && first.extent(0) == pass_count(call),
                 "expected an input of rank 3 and a state for each layer and direction");

  Value x = batch_first ? transpose(call.self().value(), 0, 1) : call.self().value();
  std::vector<Value> last;
  for (int64_t layer = 0; layer < depth; ++layer) {
    std::vector<Value> outputs;
    for (int64_t direction = 0; direction < directions; ++direction) {
      const int64_t index = layer * directions + direction;
      const Value states = pass(index, x, select(first, 0, index), direction == 1);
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
  return cell_of(call) == op::Cell::Lstm ? Returns{output, state(0), state(1)}
                                         : Returns{output, state(0)};
}

}  // namespace glow::aten
