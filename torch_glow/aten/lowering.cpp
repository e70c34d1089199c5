#include "torch_glow/aten/lowering.h"

#include "torch_glow/aten/rules.h"

namespace glow::aten {

struct Lowering::State {
  Environment environment;
  TensorTable tensors;
};

bool has_rule(std::string_view op, std::string_view overload) {
  return Rules::find(op, overload) != nullptr;
}

Lowering::Lowering(Environment environment) : state_(std::make_unique<State>()) {
  state_->environment = std::move(environment);
}

Lowering::~Lowering() = default;

Tensor Lowering::input(int64_t index, TensorType type, Strides strides, Binding binding) {
  return state_->tensors.input(index, std::move(type), std::move(strides), binding).handle;
}

Tensor Lowering::known(Scalar value, DType dtype, bool wrapped) {
  return state_->tensors.known(value, dtype, wrapped).handle;
}

std::vector<Argument> Lowering::apply(const Call& call) {
  const Rule* rule = Rules::find(call.op, call.overload);
  decline_unless(rule != nullptr, "there is no rule for this operator");
  return (*rule)(Site(call, state_->tensors, state_->environment)).values;
}

Lowered Lowering::finish(std::span<const Tensor> results) {
  return state_->tensors.finish(results);
}

}  // namespace glow::aten
