// Convolutions in 1, 2 and 3 dimensions, and their gradients.
#include <algorithm>
#include <numeric>

#include "torch_glow/aten/layers.h"
#include "torch_glow/aten/rules.h"
#include "torch_glow/aten/views.h"
#include "torch_glow/ir/composites.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

// A transposed convolution, without products with inserted zeros. Along an axis, the outputs whose
// positions leave one remainder by the stride meet the same taps, and so are an ordinary
// convolution. The phases of each axis are then interleaved.
struct Transposed {
  Shape stride, dilation, padding, extents;

  // `weights` is [G, C, O, window...].
  Value operator()(Value x, Value weights) const {
    Value result = from_axis(x, transpose(weights, 1, 2), {});
    Shape merged{result.extent(0), result.extent(1)};
    for (int64_t axis = 2; axis < result.rank(); axis += 2)
      merged.push_back(result.extent(axis) * result.extent(axis + 1));
    result = reshape(result, merged);
    for (int64_t axis = 2; int64_t extent : extents) result = slice(result, axis++, 0, extent);
    return result;
  }

  int64_t count(size_t i) const { return ceil_div(extents[i], stride[i]); }
  int64_t phases(size_t i) const { return std::min(stride[i], extents[i]); }

  // Each spatial axis is followed by one for its phases, of which the first `chosen` axes have one.
  Shape shape_of_phases(Value x, Value weights, size_t chosen) const {
    Shape shape{x.extent(0), weights.extent(0) * weights.extent(1)};
    for (size_t i = 0; i < stride.size(); ++i)
      shape.insert(shape.end(), {count(i), i < chosen ? 1 : phases(i)});
    return shape;
  }

  // `weights` is [G, O, C, window...]. `conv` describes the axes whose phase is chosen.
  Value from_axis(Value x, Value weights, const op::Conv& conv) const {
    const size_t i = conv.stride.size();
    if (i == stride.size())
      return reshape(x.builder->add(conv, {x, weights}), shape_of_phases(x, weights, i));
    std::vector<Value> parts;
    for (int64_t phase = 0; phase < phases(i); ++phase)
      parts.push_back(one_phase(x, weights, conv, phase));
    return concat(parts, 2 * static_cast<int64_t>(i) + 3);
  }

  Value one_phase(Value x, Value weights, op::Conv conv, int64_t phase) const {
    const size_t i = conv.stride.size();
    const int64_t axis = static_cast<int64_t>(i) + 2, shared = std::gcd(stride[i], dilation[i]);
    const auto reach = [&](int64_t tap) { return phase + padding[i] - tap * dilation[i]; };
    int64_t last = weights.extent(axis + 1) - 1;
    while (last >= 0 && reach(last) % stride[i] != 0) --last;
    const int64_t tap_step = stride[i] / shared, taps = last / tap_step + 1;
    const int64_t begin = reach(last) / stride[i];
    const int64_t end = begin + count(i) + (taps - 1) * (dilation[i] / shared);
    const int64_t first = std::max<int64_t>(begin, 0), limit = std::min(end, x.extent(axis));
    if (last < 0 || first >= limit)
      return x.builder->fill(0.0, compute_type(x.dtype()), shape_of_phases(x, weights, i + 1));
    conv.stride.push_back(1);
    conv.dilation.push_back(dilation[i] / shared);
    conv.pad_before.push_back(first - begin);
    conv.pad_after.push_back(end - limit);
    return from_axis(slice(x, axis, first, limit - first),
                     slice(weights, axis + 1, last, taps, -tap_step), conv);
  }
};

// Each tap of the window meets a single pixel once, which is a matmul. `weights` is as below.
Value spread_pixel(Value x, Value weights, const Transposed& plan) {
  const int64_t groups = weights.extent(0), channels = weights.extent(1);
  const Value rows = transpose(reshape(x, {x.extent(0), groups, channels}), 0, 1);
  const Value products = matmul(
      rows, reshape(weights, {groups, channels, numel(weights.shape()) / (groups * channels)}));
  Shape shape{x.extent(0), groups * weights.extent(2)}, after(2);
  for (int64_t i = 0; i < std::ssize(plan.extents); ++i) {
    shape.push_back(weights.extent(i + 3));
    after.push_back(plan.extents[i] - shape.back());
  }
  return pad(reshape(transpose(products, 0, 1), shape), Shape(shape.size()), after, 0.0);
}

// `weights` is [G, C, O, window...].
Value transposed(const Site& call, Value x, Value weights, const op::Conv& conv) {
  const int64_t spatial = std::ssize(conv.stride);
  decline_unless(x.extent(1) == weights.extent(0) * weights.extent(1),
                 "expected as many channels as the weights have");
  const Shape extra = call.per_axis("output_padding", spatial);
  Transposed plan{conv.stride, conv.dilation, conv.pad_before, {}};
  for (int64_t i = 0; i < spatial; ++i) {
    plan.extents.push_back((x.extent(i + 2) - 1) * conv.stride[i] - 2 * conv.pad_before[i] +
                           conv.dilation[i] * (weights.extent(i + 3) - 1) + extra[i] + 1);
    decline_unless(conv.stride[i] > 0 && conv.dilation[i] > 0 && conv.pad_before[i] >= 0 &&
                       extra[i] >= 0 && extra[i] < std::max(conv.stride[i], conv.dilation[i]) &&
                       plan.extents[i] > 0,
                   "the stride, dilation and padding give no output");
  }
  const bool is_seed = numel(x.shape()) == x.extent(0) * x.extent(1) &&
                       conv.dilation == Shape(spatial, 1) && conv.pad_before == Shape(spatial, 0);
  return is_seed ? spread_pixel(x, weights, plan) : plan(x, weights);
}

op::Conv window_of(const Site& call, Ref weight) {
  const int64_t spatial = weight.rank() - 2;
  op::Conv conv{call.per_axis("stride", spatial), call.per_axis("dilation", spatial), {}, {}};
  if (call.overload() != "padding" && call.op() != "_convolution_mode") {
    conv.pad_before = conv.pad_after = call.per_axis("padding", spatial);
    return conv;
  }
  const std::string mode = call.string("padding");
  decline_unless(mode == "valid" || (mode == "same" && conv.stride == Shape(spatial, 1)),
                 "the padding '", mode, "' does not suit the call");
  for (int64_t i = 0; i < spatial; ++i) {
    const int64_t total = mode == "same" ? conv.dilation[i] * (weight.extent(i + 2) - 1) : 0;
    conv.pad_before.push_back(total / 2);
    conv.pad_after.push_back(total - total / 2);
  }
  return conv;
}

bool is_transposed(const Site& call) {
  return call.flag("transposed", call.op().starts_with("conv_transpose"));
}

// Volumes stay channels-last only in oneDNN and cuDNN.
bool keeps_volume_format(const Site& call, Ref x, Ref weight) {
  if (!call.on_cpu()) return x.dtype() != DType::F64;
  const op::Conv conv = window_of(call, weight);
  Shape input = x.shape();
  // Eager first adds the padding that the other side lacks.
  for (size_t i = 0; i < 3; ++i) input[i + 2] += conv.pad_after[i] - conv.pad_before[i];
  const bool transposed = is_transposed(call);
  const auto uses_onednn = call.environment().uses_onednn;
  return uses_onednn != nullptr &&
         uses_onednn({x.dtype(), input, weight.shape(), conv.stride, conv.pad_before, conv.dilation,
                      transposed ? call.per_axis("output_padding", 3) : Shape(3),
                      call.integer("groups"), transposed});
}

Strides result_strides(const Site& call, Ref x, Ref weight, const Shape& shape) {
  Strides plain = contiguous_strides(shape);
  if (x.rank() == 5 && !keeps_volume_format(call, x, weight)) return plain;
  Strides strides = image_strides(weight.geometry(), shape);
  const bool copied = x.rank() == 3 && !is_contiguous(x.geometry());
  return strides != plain || copied ? strides : image_strides(x.geometry(), shape);
}

// The weights as [G, all but G, ...], once they and the batched input are known to suit each other.
Value grouped_weights(const Site& call, Ref x, Ref weight) {
  decline_unless(x.rank() == weight.rank() && x.rank() >= 3 && x.rank() <= 5, "the shapes ",
                 Listed{x.shape()}, " and ", Listed{weight.shape()}, " do not fit");
  decline_unless(!weight.empty() && numel(without_axes(x.shape(), {0})) > 0, "an axis is empty");
  const int64_t groups = call.integer("groups");
  decline_unless(groups > 0 && weight.extent(0) % groups == 0,
                 "the groups do not divide the weights");
  return regroup(weight.value(), 0, 1, {groups, weight.extent(0) / groups});
}

Value convolved(const Site& call, Value x, Value weights, const op::Conv& conv) {
  decline_unless(
      std::ranges::all_of(call.integers("output_padding"), [](int64_t n) { return n >= 0; }),
      "the output padding is negative");
  return is_transposed(call) ? transposed(call, x, weights, conv)
                             : call.builder().add(conv, {x, weights});
}

Returns convolution(const Site& call) {
  const Ref weight = call.tensor("weight");
  const std::optional<Ref> bias = call.optional_tensor("bias");
  const DType dtype = expect_float(expect_same_dtype({call.self(), weight, bias.value_or(weight)}));
  const bool general = call.op().find("convolution") != std::string_view::npos;
  const bool batched = general || call.self().rank() == weight.rank();
  const Ref x = batched ? call.self() : unsqueezed(call.self(), 0);
  decline_unless(general || x.rank() == call.spatial_rank() + 2, "the input's shape ",
                 Listed{x.shape()}, " does not fit");
  const Value weights = grouped_weights(call, x, weight);
  Value result = convolved(call, x.value(), weights, window_of(call, weight));
  if (bias) result = result + per_channel(*channel_vector(bias, result.extent(1)), result.rank());
  Strides strides = result_strides(call, x, weight, result.shape());
  if (batched) return call.fresh(result, dtype, strides);
  return call.fresh(select(result, 0, 0), dtype, without_axes(strides, {0}));
}

// A convolution and its transpose are each other's gradient by the input.
Value input_gradient(const Site& call, Value gradient, Value weights, const op::Conv& conv,
                     const Shape& input) {
  if (!is_transposed(call)) {
    const Shape extents(input.begin() + 2, input.end());
    return Transposed{conv.stride, conv.dilation, conv.pad_before, extents}(gradient, weights);
  }
  // Output padding beyond the stride gives positions that the input lacks.
  Value result = call.builder().add(conv, {gradient, weights});
  for (int64_t axis = 2; axis < result.rank(); ++axis) result = slice(result, axis, 0, input[axis]);
  return result;
}

Returns convolution_backward(const Site& call) {
  decline_unless(call.on_cpu(), "on a GPU it is left to cuDNN");
  const Ref gradient = call.tensor("grad_output"), x = call.tensor("input"),
            weight = call.tensor("weight");
  const DType dtype = expect_float(expect_same_dtype({gradient, x, weight}));
  const Value weights = grouped_weights(call, x, weight);
  const int64_t groups = weights.extent(0);
  const op::Conv conv = window_of(call, weight);
  decline_unless(convolved(call, x.value(), weights, conv).shape() == gradient.shape(),
                 "the gradient is not of the result's shape");
  const auto laid_out = [&](Value value) {
    return call.fresh(value, dtype, result_strides(call, x, weight, value.shape()));
  };

  std::vector<Value> factors{x.computed(), gradient.computed()};
  if (is_transposed(call)) std::swap(factors[0], factors[1]);
  const op::WeightGradient by_weights{conv, groups, without_axes(weight.shape(), {0, 1})};
  const Value by_bias =
      reduce(ScalarOp::Add, gradient.computed(), without_axes(all_axes(x.rank()), {1}));
  return wanted_gradients(
      call, {laid_out(input_gradient(call, gradient.value(), weights, conv, x.shape())),
             laid_out(reshape(call.builder().add(by_weights, factors), weight.shape())),
             call.fresh(reshape(by_bias, {gradient.extent(1)}), dtype)});
}

}  // namespace

void add_convolution_rules(Rules& rules) {
  rules.add("_convolution convolution _convolution_mode", "default deprecated", convolution);
  rules.add("conv1d conv2d conv3d", "default padding", convolution);
  rules.add("convolution_backward", "default", convolution_backward);
  rules.add("conv_transpose1d conv_transpose2d conv_transpose3d", "default input", convolution);
}

}  // namespace glow::aten
