// Linear layers and convolutions with packed weights.
#include "torch_glow/aten/packed.h"
#include "torch_glow/ir/movement.h"
#include "torch_glow/kernels/layouts.h"

namespace glow::aten {
namespace {

Quantized operand_of(const Site& call) {
  decline_unless(call.self().dtype() == DType::U8, "the input is not quint8");
  return parts_of(call.self());
}

// The bias joins the sums in their own units, where QNNPACK holds it as an integer.
Value result_codes(const Site& call, const Site& packed, const PackedProduct& product,
                   const Quantization& target) {
  Value sums = product.sums;
  if (product.bias) {
    const Value bias = *product.bias / product.scale;
    sums = sums + (packed.flag("qnnpack") ? apply(ScalarOp::Round, bias) : bias);
  }
  return rounded(call, sums * (product.scale / target.scale.to(DType::F32)), target, DType::U8);
}

Returns linear_rule(const Site& call) {
  const Site packed = call.record("W_prepack");
  const Quantization target = requested(call, DType::U8);
  const Value codes = result_codes(call, packed, packed_linear(packed, operand_of(call)), target);
  return fresh_quantized(call, codes, target, contiguous_strides(codes.shape()));
}

// Results are channels-last. One spatial axis is packed as a row of two.
Returns convolution(const Site& call) {
  const Site packed = call.record(call.has("weight") ? "weight" : "packed_weight");
  const bool is_line = call.spatial_rank() == 1;
  Quantized x = operand_of(call);
  decline_unless(x.codes.rank() == call.spatial_rank() + 2,
                 "the input has the wrong number of axes");
  if (is_line) x.codes = unsqueeze(x.codes, 2);
  const Quantization target = requested(call, DType::U8);
  Value codes = result_codes(call, packed, packed_conv(packed, x), target);
  if (is_line) codes = regroup(codes, 2, 1, {});
  return fresh_quantized(call, codes, target,
                         dense_strides(codes.shape(), channels_last(codes.rank())));
}

Returns dynamic_linear_rule(const Site& call) {
  const Site packed = call.record("W_prepack");
  const Value x = call.self().value();
  const Value y = dynamic_linear(packed, x, call.flag("reduce_range"));
  if (packed.tensor("weight").dtype() == DType::I8) require_finite_range(x);
  return call.fresh(call.op().starts_with("linear_relu") ? maximum(y, 0) : y, DType::F32);
}

}  // namespace

void add_quantized_product_rules(Rules& rules) {
  rules.add_quantized("quantized::linear quantized::linear_relu", "default", linear_rule);
  for (int spatial = 1; spatial <= 3; ++spatial) {
    rules.add_quantized(text("quantized::conv", spatial, "d quantized::conv", spatial, "d_relu"),
                        "default new", convolution);
  }
  rules.add(
      "quantized::linear_dynamic quantized::linear_relu_dynamic quantized::linear_dynamic_fp16 "
      "quantized::linear_relu_dynamic_fp16",
      "default", dynamic_linear_rule);
}

}  // namespace glow::aten
