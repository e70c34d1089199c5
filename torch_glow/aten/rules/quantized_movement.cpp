// Views, copies, joins and pools of quantized tensors, by way of the plain rules.
#include "torch_glow/aten/quantization.h"

namespace glow::aten {
namespace {

Returns as_if_plain(const Site& call) {
  const Rule* rule = Rules::find(call.whole().op, call.overload());
  ensure(rule != nullptr, call.op(), " has no plain rule");
  return (*rule)(call);
}

// For an operator that only selects among the codes. Views have their parameters already.
Returns on_codes(const Site& call) {
  const Quantization parameters = per_tensor(call.self());
  Returns results = as_if_plain(call);
  if (std::holds_alternative<Tensor>(results.values.at(0).held))
    call.ref(results.values[0]).set_quantization(parameters);
  return results;
}

Returns clone(const Site& call) {
  const Ref x = call.self();
  const MemoryFormat format = call.memory_format(MemoryFormat::Contiguous);
  decline_unless(format != MemoryFormat::Preserve, "it preserves a quantized tensor's format");
  return fresh_quantized(call, x.value(), per_tensor(x), strides_in(format, x.shape()));
}

bool is_same(Ref a, Ref b) {
  const std::optional<Scalar> known = known_element(a.value());
  return a == b || (known && known == known_element(b.value()));
}

// Without a scale and a zero point of its own, the result has those of the first part.
Returns cat(const Site& call) {
  const std::vector<Ref> parts = call.tensors(call.has("qx") ? "qx" : "tensors");
  const DType dtype = expect_same_dtype(parts);
  const Quantization target =
      call.has("scale") || call.has("zero_point") ? requested(call, dtype) : per_tensor(parts[0]);
  std::vector<Argument> converted;
  for (const Ref x : parts) {
    const Quantized source = parts_of(x);
    const bool is_kept = call.op() == "cat" && is_same(per_tensor(x).scale, target.scale) &&
                         is_same(per_tensor(x).zero_point, target.zero_point);
    const Value codes =
        is_kept ? source.codes : requantized(call, dequantize(source), target, dtype);
    converted.push_back({call.fresh(codes, dtype, suggested_format(x.geometry())).handle});
  }
  const Ref result = plain_result(call, "cat", {std::move(converted)}, "tensors");
  result.set_quantization(target);
  return result;
}

Returns max_pool(const Site& call) {
  const Ref x = call.self();
  const Quantization parameters = per_tensor(x);
  const Ref result = plain_result(call, text("max_pool", call.spatial_rank(), "d"), {x.handle});
  result.set_quantization(parameters);
  return result;
}

// Pools and means keep the parameters, so the scale plays no part.
Returns average(const Site& call) {
  const Ref x = call.self();
  const bool is_volume = call.op() == "avg_pool3d";
  decline_unless(!call.has("dtype"), "it is given a dtype");
  const Ref steps = float_result(call, call.op(), centred(parts_of(x)));
  // Eager has vector loops for dense channels-last tensors, and plain ones that round otherwise.
  const MemoryFormat last =
      is_volume || x.rank() == 5 ? MemoryFormat::ChannelsLast3d : MemoryFormat::ChannelsLast;
  const bool is_pool = call.op() != "mean", has_batch = x.rank() >= 4 && !call.op().ends_with("1d");
  const bool is_vectorized =
      is_volume || (is_pool && has_batch && is_contiguous(x.geometry(), last));
  const bool is_qnnpack = call.environment().qnnpack && x.dtype() == DType::U8 && x.rank() < 5;
  const bool is_plain = is_pool && !is_vectorized && !is_qnnpack;
  const Value codes = rounded(call, steps.value(), per_tensor(x), x.dtype(),
                              is_plain ? Rounding::AfterShift : Rounding::ThenShift);
  const Strides strides = is_vectorized           ? strides_in(last, codes.shape())
                          : is_plain && has_batch ? contiguous_strides(codes.shape())
                                                  : steps.strides();
  return fresh_quantized(call, codes, per_tensor(x), strides);
}

Returns channel_shuffle(const Site& call) {
  decline_unless(call.self().dtype() == DType::U8, "it is defined only for quint8");
  return on_codes(call);
}

}  // namespace

void add_quantized_movement_rules(Rules& rules) {
  rules.add_quantized("size sym_size", "default int", as_if_plain);
  rules.add_quantized("dim numel sym_numel is_floating_point prim::device prim::is_quantized",
                      "default", as_if_plain);
  rules.add_quantized("len", "Tensor", as_if_plain);

  rules.add_quantized(
      "view view_as _unsafe_view reshape reshape_as expand expand_as broadcast_to detach alias "
      "squeeze unsqueeze permute swapdims swapaxes t narrow split split_with_sizes chunk unfold "
      "contiguous dropout dropout_ feature_dropout",
      "default", on_codes);
  rules.add_quantized("unflatten transpose movedim select unbind", "int", on_codes);
  rules.add_quantized("slice split", "Tensor", on_codes);
  rules.add_quantized("flatten", "using_ints", on_codes);
  rules.add_quantized("squeeze", "dim dims", on_codes);
  rules.add_quantized("movedim", "intlist", on_codes);
  rules.add_quantized("split", "sizes", on_codes);
  rules.add_quantized("upsample_nearest2d", "default vec", on_codes);
  rules.add_quantized("channel_shuffle", "default", channel_shuffle);
  rules.add_quantized("clone", "default", clone);
  rules.add_quantized("cat quantized::cat quantized::cat_relu", "default", cat);

  rules.add_quantized(
      "max_pool1d max_pool2d max_pool3d quantized_max_pool1d quantized_max_pool2d "
      "quantized_max_pool3d quantized::max_pool1d quantized::max_pool2d",
      "default", max_pool);
  rules.add_quantized(
      "avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d "
      "adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d",
      "default", average);
  rules.add_quantized("mean", "default dim", average);
}

}  // namespace glow::aten
