#include "torch_glow/aten/quantization.h"

#include <limits>

namespace glow::aten {

const Quantization& per_tensor(Ref x) {
  const std::optional<Quantization>& parameters = x.quantization();
  if (!parameters) decline("expected a quantized tensor");
  decline_unless(!parameters->axis, "the tensor is quantized per channel");
  return *parameters;
}

Quantized parts_of(Ref x) {
  const Quantization& parameters = per_tensor(x);
  decline_unless(!x.empty(), "the quantized tensor is empty");
  return {x.value(), parameters.scale.to(DType::F32), parameters.zero_point.to(DType::I32)};
}

Rounding conversion_rounding(const Site& call) {
  const auto probe = call.environment().shifts_before_rounding;
  return probe != nullptr && probe() ? Rounding::AfterShift : Rounding::ThenShift;
}

Quantization quantization_of(const Site& call, Value scale, Value zero_point,
                             std::optional<int64_t> axis) {
  return {call.fresh(scale, DType::F64), call.fresh(zero_point, DType::I64), axis};
}

Quantization checked(const Quantization& parameters, DType dtype) {
  using Limits = std::numeric_limits<float>;
  const Value scale = parameters.scale.value(), zero_point = parameters.zero_point.value();
  require(ge(scale, Limits::min()) & le(scale, Limits::max()) & ge(zero_point, least_code(dtype)) &
              le(zero_point, most_code(dtype)),
          "the scale or the zero point is out of range");
  return parameters;
}

Quantization requested(const Site& call, DType dtype) {
  const auto number = [&](std::initializer_list<Site::Name> names, DType type) {
    for (const Site::Name name : names) {
      if (call.has(name)) return reshape(call.tensor(name).to(type), {});
    }
    decline("the result's scale or zero point is missing");
  };
  return checked(
      quantization_of(call, number({"output_scale", "Y_scale_i", "scale"}, DType::F64),
                      number({"output_zero_point", "Y_zero_point_i", "zero_point"}, DType::I64)),
      dtype);
}

Value rounded(const Site& call, Value steps, const Quantization& target, DType dtype,
              Rounding rounding) {
  const Value zero_point = target.zero_point.to(DType::I32);
  int64_t least = least_code(dtype);
  if (call.op().ends_with("_relu") && call.op() != "leaky_relu") {
    if (const std::optional<Scalar> known = known_element(zero_point)) {
      least = std::get<int64_t>(*known);
    } else {
      steps = where(gt(steps, 0), steps, 0);
    }
  }
  return cast(to_codes(steps, zero_point, least, most_code(dtype), rounding), dtype);
}

Value requantized(const Site& call, Value x, const Quantization& target, DType dtype,
                  Rounding rounding) {
  return rounded(call, x * (1 / target.scale.to(DType::F32)), target, dtype, rounding);
}

Ref fresh_quantized(const Site& call, Value codes, const Quantization& parameters,
                    Strides strides) {
  decline_unless(call.on_cpu(), "quantized tensors are compiled only on the CPU");
  const Ref result = call.fresh(codes, codes.dtype(), std::move(strides));
  result.set_quantization(parameters);
  return result;
}

Ref fresh_quantized(const Site& call, Value codes, const Quantization& parameters, Ref model) {
  return fresh_quantized(call, codes, parameters,
                         strides_in(suggested_format(model.geometry()), codes.shape()));
}

Ref plain_result(const Site& call, std::string_view op, Argument first, Site::Name name) {
  Call other = call.whole();
  other.op = op;
  other.arguments[0] = std::move(first);
  other.names[0] = name;
  for (size_t i = 0; i < other.names.size(); ++i) {
    if (other.names[i] == "output_scale" || other.names[i] == "output_zero_point")
      other.arguments[i] = {};
  }
  const Rule* rule = Rules::find(op, other.overload);
  ensure(rule != nullptr, op, " has no plain rule");
  return call.ref((*rule)(call.at(other)).values.at(0));
}

Ref float_result(const Site& call, std::string_view op, Value x) {
  const Ref source = call.fresh(x, DType::F32, preserved_strides(call.self().geometry()));
  return plain_result(call, op, {source.handle});
}

}  // namespace glow::aten
