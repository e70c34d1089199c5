// The norm layers and softmax.
#include <algorithm>

#include "torch_glow/aten/layers.h"
#include "torch_glow/aten/pointwise.h"
#include "torch_glow/ir/composites.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

// The `native_` forms, and their like, also return the statistics that a backward pass needs.
bool gives_statistics(const Site& call) {
  return call.op().starts_with("native_") || call.op().starts_with('_');
}

Ref statistic(const Site& call, Value value) {
  const std::vector<Ref> parameters = call.other_tensors();
  if (!call.on_cpu()) return call.fresh(value, value.dtype());
  return call.fresh(value, (parameters.empty() ? call.self() : parameters[0]).dtype());
}

Returns layer_norm(const Site& call) {
  const DType dtype = layer_dtype(call);
  const Normalized normal =
      normalized(call.self().computed(), normalized_axes(call), call.real("eps"));
  const Ref result = call.fresh(affine(normal.value, computed(call.optional_tensor("weight")),
                                       computed(call.optional_tensor("bias"))),
                                dtype);
  if (!gives_statistics(call)) return result;
  decline_unless(!result.empty(), "the input is empty");
  return {result, statistic(call, normal.mean), statistic(call, normal.scale)};
}

Returns rms_norm(const Site& call) {
  const DType dtype = layer_dtype(call);
  const Value x = call.self().computed();
  const double epsilon =
      call.real("eps", dtype == DType::F64 ? std::numeric_limits<double>::epsilon()
                                           : std::numeric_limits<float>::epsilon());
  const Value scale = 1 / sqrt(mean(x * x, normalized_axes(call)) + epsilon);
  const Ref result =
      call.fresh(affine(x * scale, computed(call.optional_tensor("weight")), std::nullopt), dtype,
                 suggested_format(call.self().geometry()));
  if (!gives_statistics(call)) return result;
  return {result, call.fresh(scale, scale.dtype())};
}

Returns group_norm(const Site& call) {
  const DType dtype = layer_dtype(call);
  const Ref x = call.self();
  const int64_t groups = call.integer(gives_statistics(call) ? "group" : "num_groups");
  decline_unless(groups > 0 && x.extent(1) % groups == 0, "the groups do not divide the channels");
  decline_unless(numel(without_axes(x.shape(), {0})) > 0, "an axis is empty");
  const Value split = regroup(x.computed(), 1, 1, {groups, x.extent(1) / groups});
  const Normalized normal = normalized(split, axes_from(2, split.rank()), call.real("eps"));
  const Ref result = call.fresh(channel_affine(call, reshape(normal.value, x.shape())), dtype,
                                suggested_format(x.geometry()));
  if (!gives_statistics(call)) return result;
  const Shape sizes{call.integer("N"), call.integer("C"), call.integer("HxW")};
  decline_unless(sizes == Shape{x.extent(0), x.extent(1), numel(without_axes(x.shape(), {0, 1}))},
                 Listed{sizes}, " does not describe ", Listed{x.shape()});
  const Shape shape{x.extent(0), groups};
  return {result, statistic(call, reshape(normal.mean, shape)),
          statistic(call, reshape(normal.scale, shape))};
}

Value length(Value x, const Axes& axes) { return sqrt(reduce(ScalarOp::Add, x * x, axes)); }

Returns weight_norm(const Site& call) {
  const Ref v = call.tensor("v"), g = call.tensor("g");
  const DType dtype = expect_float(expect_same_dtype({v, g}));
  const int64_t kept = call.integer("dim");
  decline_unless(kept >= -1 && kept < v.rank(), "the axis ", kept, " is out of range");
  const Value lengths = length(v.computed(), without_axes(all_axes(v.rank()), {kept}));
  decline_unless(g.shape() == lengths.shape() || (kept == -1 && g.rank() == 0),
                 "expected a gain per norm");
  return call.fresh(v.computed() * (g.computed() / lengths), dtype);
}

Returns cosine_similarity(const Site& call) {
  const Ref a = call.tensor("x1"), b = call.tensor("x2");
  const DType dtype = expect_float(call.result_type({a, b}));
  const Shape shape = broadcast_shapes(a.shape(), b.shape());
  const int64_t axis = wrap_axis(call.integer("dim"), std::ssize(shape));
  decline_unless(call.real("eps") >= 0, "eps is negative");
  const auto unit = [&](Ref operand) {
    const Value x = at_least_1d(broadcast(operand.computed(dtype), shape));
    return x / maximum(length(x, {axis}), call.real("eps"));
  };
  return call.fresh(select(reduce(ScalarOp::Add, unit(a) * unit(b), {axis}), axis, 0), dtype);
}

Rule along_axis(Value (*function)(Value, int64_t)) {
  return [function](const Site& call) {
    const Ref x = call.self();
    decline_unless(!call.flag("half_to_float"), "half_to_float is not supported");
    const DType dtype = expect_float(call.dtype(x.dtype()));
    const Value result =
        function(at_least_1d(x.computed(dtype)), wrap_axis(call.integer("dim"), x.rank()));
    return call.fresh(reshape(result, x.shape()), dtype);
  };
}

}  // namespace

void add_normalization_rules(Rules& rules) {
  rules.add("layer_norm native_layer_norm", "default", layer_norm);
  rules.add("rms_norm _fused_rms_norm", "default", rms_norm);
  rules.add("group_norm native_group_norm", "default", group_norm);
  rules.add("_weight_norm", "default", weight_norm);
  rules.add("cosine_similarity", "default", cosine_similarity);
  rules.add("softmax _softmax special_softmax", "default int", along_axis(softmax));
  rules.add("log_softmax _log_softmax special_log_softmax", "default int", along_axis(log_softmax));
  rules.add("_safe_softmax", "default", along_axis(safe_softmax));
}

}  // namespace glow::aten
