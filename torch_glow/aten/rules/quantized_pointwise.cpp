// Arithmetic, activations and norms of quantized tensors.
#include "torch_glow/aten/layers.h"
#include "torch_glow/aten/pointwise.h"
#include "torch_glow/aten/quantization.h"
#include "torch_glow/ir/composites.h"

namespace glow::aten {
namespace {

using enum DType;

Returns add_or_mul(const Site& call) {
  const Ref first = call.tensor("qa"), second = call.tensor("qb");
  const DType dtype = expect_same_dtype({first, second});
  const Quantized a = parts_of(first), b = parts_of(second);
  const Quantization target = requested(call, dtype);
  const Value inverse = 1 / target.scale.to(F32);
  const Value steps = call.op().starts_with("add")
                          ? (dequantize(a) + dequantize(b)) * inverse
                          : centred(a) * centred(b) * (a.scale * b.scale * inverse);
  const Value codes = rounded(call, steps, target, dtype);
  if (codes.shape() == first.shape() || call.op().starts_with("mul"))
    return fresh_quantized(call, codes, target, first);
  // Eager makes a sum like its first operand, and lays it out anew if that is too small.
  return fresh_quantized(call, codes, target,
                         elementwise_strides(codes.shape(), {first.geometry(), second.geometry()}));
}

// The zero point moves by the number. Where it would leave the codes, the scale grows instead.
Returns add_number(const Site& call) {
  const Ref x = call.tensor("qa");
  const Quantized source = parts_of(x);
  const Quantization& old = per_tensor(x);
  const Value shift =
      apply(ScalarOp::Round, reshape(call.tensor("b").to(F64), {}) / old.scale.value());
  require(lt(abs(shift), 1 << 30), "the number is too large for the scale");
  const int64_t least = least_code(x.dtype()), most = most_code(x.dtype());
  const Value moved = old.zero_point.to(F64) - shift;
  const Value span = maximum(moved, most) - minimum(moved, least);
  const Quantization target =
      quantization_of(call, span / (most - least) * old.scale.value(), clamp(moved, least, most));
  const Value steps = centred({source.codes, source.scale, cast(moved, I32)}) *
                      (source.scale * (1 / target.scale.to(F32)));
  return fresh_quantized(call, rounded(call, steps, target, x.dtype()), target, x);
}

Value at_least(Value codes, Ref zero_point) { return maximum(codes, zero_point.to(codes.dtype())); }

// The scale takes the number's size, and the codes its sign.
Returns multiply_by_number(const Site& call) {
  const Ref x = call.tensor("qa");
  const double factor = call.real("b");
  Value codes = parts_of(x).codes;
  Value scale = per_tensor(x).scale.value() * std::abs(factor);
  Value zero_point = per_tensor(x).zero_point.value();
  if (factor == 0) {
    codes = call.builder().fill(0.0, x.dtype(), x.shape());
    scale = call.builder().fill(1.0, F64);
    zero_point = call.builder().fill(0.0, I64);
  } else if (factor < 0) {
    codes = ~codes;
    zero_point = least_code(x.dtype()) + most_code(x.dtype()) - zero_point;
  }
  const Quantization target = checked(quantization_of(call, scale, zero_point), x.dtype());
  if (call.op().ends_with("relu")) codes = at_least(codes, target.zero_point);
  return fresh_quantized(call, codes, target, x);
}

Returns relu(const Site& call) {
  const Ref x = call.self();
  return fresh_quantized(call, at_least(parts_of(x).codes, per_tensor(x).zero_point), per_tensor(x),
                         x);
}

Returns clamp_codes(const Site& call) {
  const Ref x = call.self();
  const Quantization& parameters = per_tensor(x);
  const auto code = [&](Site::Name name, double otherwise) {
    const Value bound = call.builder().fill(call.real(name, otherwise), F32);
    return requantized(call, bound, parameters, x.dtype(), conversion_rounding(call));
  };
  const bool is_clamp = call.op() == "clamp";
  decline_unless(!is_clamp || call.has("min") || call.has("max"), "there is no limit");
  const Value low = is_clamp ? code("min", -kInfinity) : code("min_val", 0);
  const Value high = is_clamp ? code("max", kInfinity) : code("max_val", 6);
  const Value codes = clamp(parts_of(x).codes, low, high);
  if (call.flag("inplace")) {
    x.write(codes);
    return x;
  }
  return fresh_quantized(call, codes, parameters, x);
}

// The parameters of an operator's result: as the call asks, or fixed by its range, or unchanged.
Quantization result_parameters(const Site& call) {
  const DType dtype = call.self().dtype();
  if (call.has("output_scale")) return requested(call, dtype);
  const auto fixed = [&](double scale, int64_t above_least) {
    return quantization_of(call, call.builder().fill(scale, F64),
                           call.builder().fill(least_code(dtype) + above_least, I64));
  };
  if (call.op().ends_with("sigmoid")) return fixed(1.0 / 256, 0);
  return call.op() == "tanh" ? fixed(1.0 / 128, 128) : per_tensor(call.self());
}

// Dequantizes, applies the float operator of the same name, and quantizes.
Returns through_floats(const Site& call) {
  const Ref x = call.self();
  const Ref reals = float_result(call, call.op(), dequantize(parts_of(x)));
  const Quantization target = result_parameters(call);
  return fresh_quantized(call, requantized(call, reals.value(), target, x.dtype()), target, reals);
}

Returns batch_norm_rule(const Site& call) {
  const Ref x = call.self();
  const bool names_rank = call.op().find_first_of("23") != Site::Name::npos;
  decline_unless(names_rank ? x.rank() == call.spatial_rank() + 2 : x.rank() == 4 || x.rank() == 5,
                 "the input has the wrong number of axes");
  const auto vector = [&](Site::Name name) {
    decline_unless(call.tensor(name).dtype() == F32, "expected parameters of float32");
    return *channel_vector(call.tensor(name), x.extent(1));
  };
  const Quantized source = parts_of(x);
  const Quantization target = requested(call, x.dtype());
  const Value gain = 1 / sqrt(vector("var") + call.real("eps")) * vector("weight");
  const Value scale = target.scale.to(F32);
  const Value steps =
      mul_add(centred(source), per_channel(gain * (source.scale / scale), x.rank()),
              per_channel((vector("bias") - vector("mean") * gain) / scale, x.rank()));
  const MemoryFormat format =
      x.rank() == 4 ? MemoryFormat::ChannelsLast : MemoryFormat::ChannelsLast3d;
  return fresh_quantized(call, rounded(call, steps, target, x.dtype()), target,
                         strides_in(format, x.shape()));
}

}  // namespace

void add_quantized_pointwise_rules(Rules& rules) {
  rules.add_quantized("quantized::add quantized::add_relu quantized::mul quantized::mul_relu",
                      "default", add_or_mul);
  for (const auto& [name, rule] : {std::pair{"quantized::add", &add_number},
                                   std::pair{"quantized::mul", &multiply_by_number}}) {
    rules.add_quantized(text(name, " ", name, "_relu"), "Scalar Scalar2", rule);
    rules.add_quantized(text(name, "_scalar ", name, "_scalar_relu"), "default", rule);
    rules.add_quantized(text(name, "_scalar"), "Tensor", rule);
  }
  rules.add_quantized("relu relu_", "default", relu);
  rules.add_quantized("clamp hardtanh hardtanh_ relu6 relu6_ quantized::clamp quantized::relu6",
                      "default", clamp_codes);
  rules.add_quantized(
      "sigmoid hardsigmoid tanh leaky_relu leaky_relu_ quantized::sigmoid "
      "quantized::hardswish "
      "quantized::leaky_relu quantized::layer_norm",
      "default", through_floats);
  rules.add_quantized(
      "quantized::batch_norm quantized::batch_norm_relu quantized::batch_norm2d "
      "quantized::batch_norm2d_relu quantized::batch_norm3d quantized::batch_norm3d_relu",
      "default", batch_norm_rule);
}

}  // namespace glow::aten
