#include "torch_glow/kernels/cells.h"

namespace glow {

std::vector<InstrId> next_states(BodyBuilder& builder, op::Cell cell,
                                 const std::vector<InstrId>& input,
                                 const std::vector<InstrId>& recurrent, InstrId last_state) {
  using enum ScalarOp;
  // Arguments are evaluated in no fixed order, so no call has two that add instructions.
  BodyBuilder& b = builder;
  const DType dtype = b.body[last_state].dtype;
  const auto gate = [&](size_t i) { return b.apply(Add, input[i], recurrent[i]); };
  const auto sigmoid = [&](size_t i) {
    const InstrId one = b.constant(1.0, dtype);
    return b.apply(Div, one, b.apply(Add, one, b.apply(Exp, b.apply(Neg, gate(i)))));
  };
  switch (cell) {
    case op::Cell::Tanh: return {b.apply(Tanh, gate(0))};
    case op::Cell::Relu: {
      const InstrId sum = gate(0);
      return {b.apply(Max, sum, b.constant(0.0, dtype))};
    }
    case op::Cell::Gru: {
      const InstrId fresh = b.apply(Tanh, b.apply(MulAdd, sigmoid(0), recurrent[2], input[2]));
      const InstrId kept = sigmoid(1);
      return {b.apply(MulAdd, kept, b.apply(Sub, last_state, fresh), fresh)};
    }
    case op::Cell::Lstm: break;
  }
  const InstrId entering = sigmoid(0), added = b.apply(Mul, entering, b.apply(Tanh, gate(2)));
  const InstrId c = b.apply(MulAdd, sigmoid(1), last_state, added), leaving = sigmoid(3);
  return {b.apply(Mul, leaving, b.apply(Tanh, c)), c};
}

}  // namespace glow
