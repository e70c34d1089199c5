// Between floats, plain integers and PyTorch's quantized tensors.
#include <limits>

#include "torch_glow/aten/quantization.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

DType code_dtype(const Site& call) {
  const int64_t code = call.integer("dtype");
  decline_unless(code == kQUInt8 || code == kQInt8, "only quint8 and qint8 are compiled");
  return code == kQUInt8 ? DType::U8 : DType::I8;
}

// `codes` with parameters that broadcast against them.
Quantized spread(Value codes, const Quantization& parameters) {
  const auto placed = [&](Value x) {
    return parameters.axis ? along(x, *parameters.axis, codes.rank()) : x;
  };
  return {codes, placed(parameters.scale.to(DType::F32)),
          placed(parameters.zero_point.to(DType::I32))};
}

Returns quantize_to(const Site& call, const Quantization& target, DType dtype) {
  const Ref x = call.self();
  decline_unless(x.dtype() == DType::F32, "expected float32, but got ", x.dtype());
  const auto [reals, scale, zero_point] = spread(x.value(), target);
  // Eager gives NaN the greatest code per tensor, and the least per channel.
  constexpr float kGreatest = std::numeric_limits<float>::max();
  const Value numbers = target.axis ? reals : where(lt(reals, kGreatest), reals, kGreatest);
  const Quantized result = quantize(numbers, scale, zero_point, least_code(dtype), most_code(dtype),
                                    conversion_rounding(call));
  return fresh_quantized(call, result.codes, target, x);
}

Returns quantize_per_tensor(const Site& call) {
  const DType dtype = code_dtype(call);
  return quantize_to(call, requested(call, dtype), dtype);
}

Returns quantize_per_channel(const Site& call) {
  const DType dtype = code_dtype(call);
  const Ref scales = call.tensor("scales"), zero_points = call.tensor("zero_points");
  const int64_t axis = call.integer("axis");
  decline_unless(axis >= 0 && scales.shape() == Shape{call.self().extent(axis)} &&
                     zero_points.shape() == scales.shape() && is_float(scales.dtype()),
                 "expected a scale and a zero point for each channel");
  decline_unless(is_integer(zero_points.dtype()), "the zero points are not integers");
  const Quantization target = quantization_of(call, scales.value(), zero_points.value(), axis);
  return quantize_to(call, checked(target, dtype), dtype);
}

Returns dequantize_rule(const Site& call) {
  const Ref x = call.self();
  return call.fresh(dequantize(spread(x.value(), x.quantization().value())), DType::F32,
                    suggested_format(x.geometry()));
}

Returns int_repr(const Site& call) {
  const Ref x = call.self();
  return call.fresh(x.value(), x.dtype(), suggested_format(x.geometry()));
}

Returns from_codes(const Site& call) {
  const Ref x = call.self();
  decline_unless(is_code(x.dtype()), "only quint8 and qint8 are compiled");
  return fresh_quantized(call, x.value(), requested(call, x.dtype()), x);
}

}  // namespace

void add_quantized_conversion_rules(Rules& rules) {
  rules.add("quantize_per_tensor", "default tensor_qparams", quantize_per_tensor);
  rules.add("quantize_per_channel", "default", quantize_per_channel);
  rules.add("_make_per_tensor_quantized_tensor", "default", from_codes);
  rules.add_quantized("dequantize", "self tensor", dequantize_rule);
  rules.add_quantized("int_repr", "default", int_repr);
  rules.add_quantized("prim::dtype", "default", [](const Site& call) {
    return Scalar(call.self().dtype() == DType::U8 ? kQUInt8 : kQInt8);
  });
}

}  // namespace glow::aten
