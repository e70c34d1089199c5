// Views, copies, joins and pools of quantized tensors, by way of the plain rules.
#include <algorithm>

#include "torch_glow/aten/quantization.h"
#include "torch_glow/aten/views.h"
#include "torch_glow/kernels/layouts.h"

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

bool is_dense_channels_last(Ref x) {
  return x.rank() == 4 && is_contiguous(x.geometry(), MemoryFormat::ChannelsLast);
}

Returns upsample(const Site& call) {
  const Ref x = call.self(), result = call.ref(on_codes(call).values.at(0));
  if (is_dense_channels_last(x)) return result;
  return fresh_quantized(call, result.value(), per_tensor(x), contiguous_strides(result.shape()));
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
  // Only ATen's operator counts the axis from the end before it looks for this case.
  const int64_t axis = call.integer("dim");
  const bool interleaves = (axis == 1 || (axis == -3 && call.has("tensors"))) &&
                           std::ranges::all_of(parts, is_dense_channels_last);
  return fresh_quantized(
      call, result.value(), target,
      interleaves ? strides_in(MemoryFormat::ChannelsLast, result.shape()) : result.strides());
}

// Eager's pools have vector loops for dense channels-last batches, and plain ones for the rest.
bool takes_vector_loops(const Site& call) {
  const Ref x = call.self();
  if (x.rank() != call.spatial_rank() + 2) return false;
  return call.op() == "avg_pool3d" ||
         is_contiguous(permuted(x, channels_last(x.rank())).geometry());
}

Ref pool_result(const Site& call, Value codes) {
  const Axes order =
      takes_vector_loops(call) ? channels_last(codes.rank()) : all_axes(codes.rank());
  return fresh_quantized(call, codes, per_tensor(call.self()), dense_strides(codes.shape(), order));
}

Returns max_pool(const Site& call) {
  const std::string op = text("max_pool", call.spatial_rank(), "d");
  return pool_result(call, plain_result(call, op, {call.self().handle}).value());
}

// Averages keep the parameters, so the scale plays no part.
Value average_codes(const Site& call, Rounding rounding) {
  const Ref x = call.self();
  const Ref steps = float_result(call, call.op(), centred(parts_of(x)));
  return rounded(call, steps.value(), per_tensor(x), x.dtype(), rounding);
}

// Whether the arguments have some sum divided by other than the size of the window.
bool changes_divisor(const Site& call) {
  return call.has("divisor_override") ||
         (call.has("padding") && !call.flag("count_include_pad") &&
          std::ranges::any_of(call.integers("padding"), [](int64_t size) { return size != 0; }));
}

Returns average_pool(const Site& call) {
  const bool is_qnnpack = call.environment().qnnpack && call.self().dtype() == DType::U8 &&
                          call.spatial_rank() < 3 && !call.flag("ceil_mode");
  decline_unless(!is_qnnpack || !changes_divisor(call),
                 "QNNPACK ignores count_include_pad and divisor_override");
  const bool shifts_last = is_qnnpack || takes_vector_loops(call);
  return pool_result(call,
                     average_codes(call, shifts_last ? Rounding::ThenShift : Rounding::AfterShift));
}

Returns mean_rule(const Site& call) {
  decline_unless(!call.has("dtype"), "it is given a dtype");
  const Value codes = average_codes(call, Rounding::ThenShift);
  return fresh_quantized(call, codes, per_tensor(call.self()), contiguous_strides(codes.shape()));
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
  rules.add_quantized("upsample_nearest2d", "default vec", upsample);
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
      "default", average_pool);
  rules.add_quantized("mean", "default dim", mean_rule);
}

}  // namespace glow::aten
