#include "torch_glow/aten/packed.h"

#include "torch_glow/aten/layers.h"
#include "torch_glow/aten/pointwise.h"
#include "torch_glow/aten/quantization.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

// `arranged` turns a tensor that starts with the outputs' axis into the contraction's operand.
PackedProduct packed_product(const Site& packed, const Op& contraction, const Quantized& x,
                             const std::function<Value(Value)>& arranged) {
  const Ref weight = packed.tensor("weight");
  decline_unless(weight.dtype() == DType::I8, "the weights were packed for another operator");
  const auto per_output = [&](Site::Name name) {
    const Value vector = *channel_vector(packed.tensor(name), weight.extent(0));
    return arranged(along(vector, 0, weight.rank()));
  };
  const Quantized weights{
      arranged(weight.value()), per_output("scale"),
      packed.has("zero_point") ? per_output("zero_point") : packed.builder().fill(0.0, DType::I32)};
  PackedProduct result{integer_sums(contraction, x, weights),
                       x.scale * along_results(contraction, weights.scale)};
  if (packed.has("bias")) result.bias = along_results(contraction, per_output("bias"));
  return result;
}

// [outputs, inputs] as the right operand of a MatMul of `rank` axes.
Value as_columns(Value weights, int64_t rank) { return with_rank(transpose(weights, 0, 1), rank); }

void expect_rows(const Site& packed, Value x) {
  decline_unless(x.rank() >= 2 && x.extent(x.rank() - 1) == packed.tensor("weight").extent(1),
                 "the input does not suit the weights");
}

std::pair<Value, Value> range_of(Value x) {
  return {fold_all(ScalarOp::Min, x), fold_all(ScalarOp::Max, x)};
}

// The codes from 0 to `most` span the range of `x`, and 0.
Quantized quantize_over_range(Value x, int64_t most) {
  const auto [least, greatest] = range_of(x);
  const Value low = cast(minimum(least, 0), DType::F64);
  const Value exact = (cast(maximum(greatest, 0), DType::F64) - low) / most;
  const Value step = where(eq(1 / cast(exact, DType::F32), kInfinity), kScaleOfNoRange, exact);
  const Value zero_point = cast(apply(ScalarOp::Round, -low / step), DType::I32);
  // Eager clamps at 255 even for 7 bits, where two ties can add up to one code more than `most`.
  return quantize(x, maximum(cast(step, DType::F32), kLeastScale), zero_point, 0,
                  std::min<int64_t>(most + 1, 255), Rounding::ThenShift);
}

}  // namespace

PackedProduct packed_linear(const Site& packed, const Quantized& x) {
  expect_rows(packed, x.codes);
  return packed_product(packed, op::MatMul{}, x,
                        [&](Value weights) { return as_columns(weights, x.codes.rank()); });
}

PackedProduct packed_conv(const Site& packed, const Quantized& x) {
  decline_unless(!packed.flag("transposed"), "the weights were packed for another operator");
  const int64_t groups = packed.integer("groups");
  const Shape padding = packed.integers("padding");
  const op::Conv conv{packed.integers("stride"), packed.integers("dilation"), padding, padding};
  return packed_product(packed, conv, x, [&](Value weights) {
    return regroup(weights, 0, 1, {groups, weights.extent(0) / groups});
  });
}

Value dynamic_linear(const Site& packed, Value x, bool reduce_range) {
  decline_unless(x.dtype() == DType::F32 && numel(x.shape()) > 0,
                 "expected an input of float32 that is not empty");
  const Ref weight = packed.tensor("weight");
  if (weight.dtype() == DType::F16) {
    expect_rows(packed, x);
    const Value sums = matmul(x, as_columns(weight.value(), 2));
    const auto bias = channel_vector(packed.optional_tensor("bias"), weight.extent(0));
    return bias ? sums + *bias : sums;
  }
  const int64_t most = reduce_range && !packed.flag("qnnpack") ? 127 : 255;
  const auto [sums, scale, bias] = packed_linear(packed, quantize_over_range(x, most));
  return bias ? mul_add(sums, scale, *bias) : sums * scale;
}

void require_finite_range(Value x) {
  const auto [least, greatest] = range_of(x);
  require(gt(least, -kInfinity) & lt(greatest, kInfinity), "the input is not finite");
}

}  // namespace glow::aten
