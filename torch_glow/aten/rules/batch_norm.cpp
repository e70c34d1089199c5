// Batch norm with running or measured statistics, its gradients, and instance norm.
#include <algorithm>

#include "torch_glow/aten/layers.h"
#include "torch_glow/aten/pointwise.h"
#include "torch_glow/ir/composites.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

// A vector each, in the compute type. The variance is the biased one.
struct Statistics {
  Value mean, variance;
};

Ref input_of(const Site& call) {
  const Ref x = call.tensor("input");
  decline_unless(x.rank() >= 2 && !x.empty(), "the input is empty or has no channels");
  return x;
}

std::optional<Value> vector_of(const Site& call, std::string_view name) {
  return channel_vector(call.optional_tensor(name), input_of(call).extent(1));
}

int64_t per_channel_count(Value x) { return numel(x.shape()) / x.extent(1); }

// One after the other, so that they share a pass over memory.
std::array<Value, 2> channel_sums(std::array<Value, 2> terms) {
  for (Value& x : terms) x = reduce(ScalarOp::Add, x, without_axes(all_axes(x.rank()), {1}));
  for (Value& x : terms) x = reshape(x, {x.extent(1)});
  return terms;
}

Statistics running(const Site& call) {
  const std::optional<Value> mean = vector_of(call, "running_mean"),
                             variance = vector_of(call, "running_var");
  decline_unless(mean && variance, "there are no running statistics");
  return {*mean, *variance};
}

Statistics measured(const Site& call) {
  const Value x = input_of(call).computed();
  const Moments batch = moments(call, x, without_axes(all_axes(x.rank()), {1}));
  const auto vector = [&](Value moment) { return cast(reshape(moment, {x.extent(1)}), x.dtype()); };
  return {vector(batch.mean), vector(batch.variance)};
}

Value inverse_deviation(const Site& call, Value variance) {
  return 1 / sqrt(variance + call.real("eps"));
}

Value with_running(const Site& call) {
  const auto [mean, variance] = running(call);
  return batch_norm(input_of(call).computed(), mean, variance, vector_of(call, "weight"),
                    vector_of(call, "bias"), call.real("eps"));
}

Value with_measured(const Site& call, const Statistics& statistics) {
  const Value x = input_of(call).computed();
  const Value scale =
      affine(inverse_deviation(call, statistics.variance), vector_of(call, "weight"), std::nullopt);
  const std::optional<Value> bias = vector_of(call, "bias");
  return affine(x - per_channel(statistics.mean, x.rank()), per_channel(scale, x.rank()),
                bias ? std::optional(per_channel(*bias, x.rank())) : bias);
}

// For a tensor of the input's shape. Eager's fast kernels want every vector without gaps.
Ref laid_out(const Site& call, Value value) {
  const Ref x = input_of(call);
  MemoryFormat format = suggested_format(x.geometry());
  const bool dense_vectors = std::ranges::all_of(
      std::array{"weight", "bias", "running_mean", "running_var"}, [&](const char* name) {
        const std::optional<Ref> vector = call.optional_tensor(name);
        return !vector || is_contiguous(vector->geometry(), MemoryFormat::Contiguous);
      });
  for (MemoryFormat exact :
       {MemoryFormat::ChannelsLast, MemoryFormat::ChannelsLast3d, MemoryFormat::Contiguous}) {
    if (dense_vectors && is_contiguous(x.geometry(), exact)) format = exact;
  }
  return call.fresh(value, x.dtype(), format);
}

// The schemas of these operators do not declare the write, so the graph around a group may have
// been reordered across it.
void expect_no_update(const Site& call) {
  decline_unless(!call.has("running_mean") && !call.has("running_var"),
                 "it updates running statistics");
}

Returns batch_norm_rule(const Site& call) {
  layer_dtype(call);
  if (!call.flag("training")) return laid_out(call, with_running(call));
  expect_no_update(call);
  return laid_out(call, with_measured(call, measured(call)));
}

Returns instance_norm(const Site& call) {
  const DType dtype = layer_dtype(call);
  if (!call.flag("use_input_stats")) return call.fresh(with_running(call), dtype);
  expect_no_update(call);
  const Value x = input_of(call).computed();
  return call.fresh(channel_affine(call, normalize(x, axes_from(2, x.rank()), call.real("eps"))),
                    dtype);
}

// The running statistics after this batch.
Statistics updated(const Site& call, const Statistics& batch) {
  const auto count = static_cast<double>(per_channel_count(input_of(call).value()));
  const double momentum = call.real("momentum");
  const Statistics before = running(call);
  return {batch.mean * momentum + before.mean * (1 - momentum),
          batch.variance * (count / (count - 1)) * momentum + before.variance * (1 - momentum)};
}

// The forms that also return the mean and the inverse deviation for the backward pass.
Returns native_batch_norm(const Site& call) {
  const DType dtype = layer_dtype(call);
  const std::vector<Ref> parameters = call.other_tensors();
  const DType saved_type = !call.on_cpu()       ? compute_type(dtype)
                           : parameters.empty() ? dtype
                                                : parameters[0].dtype();
  const bool training = call.flag("training");
  const Statistics statistics = training ? measured(call) : running(call);
  const auto saved = [&](Value vector) {
    return call.fresh(training || !call.on_cpu() ? vector : slice(vector, 0, 0, 0), saved_type);
  };
  const Ref result =
      laid_out(call, training ? with_measured(call, statistics) : with_running(call));
  const Ref mean = saved(statistics.mean),
            inverse = saved(inverse_deviation(call, statistics.variance));
  if (!call.op().ends_with("functional")) {
    if (training) expect_no_update(call);
    return {result, mean, inverse};
  }
  const Statistics after = training ? updated(call, statistics) : statistics;
  return {result, mean, inverse, call.fresh_like(after.mean, call.tensor("running_mean")),
          call.fresh_like(after.variance, call.tensor("running_var"))};
}

Returns native_batch_norm_backward(const Site& call) {
  const Ref x = input_of(call);
  decline_unless(call.self().shape() == x.shape() && call.self().dtype() == x.dtype(),
                 "the gradient is not of the input's type");
  std::vector<Ref> parameters = call.other_tensors();
  std::erase_if(parameters, [](Ref tensor) { return tensor.rank() != 1 || tensor.empty(); });
  const DType dtype = layer_dtype(x, parameters);
  const bool training = call.flag("train");
  const std::optional<Value> mean = vector_of(call, training ? "save_mean" : "running_mean"),
                             spread = vector_of(call, training ? "save_invstd" : "running_var");
  decline_unless(mean && spread, "there are no statistics");
  const Value inverse = training ? *spread : inverse_deviation(call, *spread);

  const auto by_channel = [&](Value vector) { return per_channel(vector, x.rank()); };
  const Value gradient = call.self().computed(), centred = x.computed() - by_channel(*mean);
  const auto [by_bias, projection] = channel_sums({gradient, gradient * centred});
  const Value by_weight = projection * inverse;
  const int64_t count = per_channel_count(gradient);
  const Value unscaled = training ? mul_add(centred, by_channel(by_weight * inverse / -count),
                                            gradient - by_channel(by_bias / count))
                                  : gradient;
  const Value scale = affine(inverse, vector_of(call, "weight"), std::nullopt);
  const DType parameter_type = parameters.empty() ? dtype : parameters[0].dtype();
  return wanted_gradients(
      call, {laid_out(call, unscaled * by_channel(scale)), call.fresh(by_weight, parameter_type),
             call.fresh(by_bias, parameter_type)});
}

}  // namespace

void add_batch_norm_rules(Rules& rules) {
  rules.add("batch_norm", "default", batch_norm_rule);
  rules.add("instance_norm", "default", instance_norm);
  rules.add(
      "native_batch_norm _native_batch_norm_legit_functional _native_batch_norm_legit_no_training",
      "default", native_batch_norm);
  rules.add("_native_batch_norm_legit", "no_stats", native_batch_norm);
  rules.add("native_batch_norm_backward", "default", native_batch_norm_backward);
}

}  // namespace glow::aten
