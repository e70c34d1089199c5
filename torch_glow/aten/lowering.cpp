#include "torch_glow/aten/lowering.h"

#include <algorithm>

#include "torch_glow/aten/rules.h"

namespace glow::aten {
namespace {

bool holds_quantized(TensorTable& table, const std::vector<Argument>& arguments) {
  return std::ranges::any_of(arguments, [&](const Argument& argument) {
    if (const auto* tensor = std::get_if<Tensor>(&argument.held))
      return Ref{&table, *tensor}.quantization().has_value();
    const auto* items = std::get_if<std::vector<Argument>>(&argument.held);
    return items != nullptr && holds_quantized(table, *items);
  });
}

}  // namespace

struct Lowering::State {
  Environment environment;
  TensorTable tensors;
};

bool has_rule(std::string_view op, std::string_view overload) {
  return Rules::find(op, overload) != nullptr || Rules::find_quantized(op, overload) != nullptr;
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

void Lowering::set_quantization(Tensor codes, Tensor scale, Tensor zero_point,
                                std::optional<int64_t> axis) {
  TensorTable* table = &state_->tensors;
  Ref{table, codes}.set_quantization({{table, scale}, {table, zero_point}, axis});
}

const Shape& Lowering::shape(Tensor tensor) const { return Ref{&state_->tensors, tensor}.shape(); }

const Strides& Lowering::strides(Tensor tensor) const {
  return Ref{&state_->tensors, tensor}.strides();
}

std::vector<Argument> Lowering::apply(const Call& call) {
  const bool is_quantized = holds_quantized(state_->tensors, call.arguments);
  const Rule* rule = (is_quantized ? Rules::find_quantized : Rules::find)(call.op, call.overload);
  decline_unless(rule != nullptr, "there is no rule for this operator on ",
                 is_quantized ? "quantized tensors" : "tensors that are not quantized");
  state_->tensors.builder().origin = call.origin;
  return (*rule)(Site(call, state_->tensors, state_->environment)).values;
}

Lowered Lowering::finish(std::span<const Tensor> results) {
  state_->tensors.builder().origin = kNoOrigin;
  return state_->tensors.finish(results);
}

}  // namespace glow::aten
