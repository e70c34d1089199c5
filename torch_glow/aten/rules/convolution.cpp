// Convolutions in 1, 2 and 3 dimensions.
#include <algorithm>
#include <numeric>

#include "torch_glow/aten/layers.h"
#include "torch_glow/aten/movement.h"
#include "torch_glow/aten/rules.h"
#include "torch_glow/aten/views.h"
#include "torch_glow/ir/composites.h"

namespace glow::aten {
namespace {

// A transposed convolution, without products with inserted zeros. Along an axis, the outputs whose
// positions leave one remainder by the stride meet the same taps, and so are an ordinary
// convolution. The phases of each axis are then interleaved.
struct Transposed {
  Shape stride, dilation, padding, extents;

  // `weights` is [G, O, C, window...]. `conv` describes the axes whose phase is chosen.
  Value from_axis(Value x, Value weights, const op::Conv& conv) const {
    const size_t i = conv.stride.size();
    if (i == stride.size()) return x.builder->add(conv, {x, weights});
    const int64_t axis = static_cast<int64_t>(i) + 2, count = ceil_div(extents[i], stride[i]);
    std::vector<Value> phases;
    for (int64_t phase = 0; phase < std::min(stride[i], extents[i]); ++phase) {
      phases.push_back(one_phase(x, weights, conv, phase, count));
    }
    const int64_t total = count * std::ssize(phases);
    return slice(regroup(stack(phases, axis + 1), axis, 2, {total}), axis, 0, extents[i]);
  }

  Value one_phase(Value x, Value weights, op::Conv conv, int64_t phase, int64_t count) const {
    const size_t i = conv.stride.size();
    const int64_t axis = static_cast<int64_t>(i) + 2, shared = std::gcd(stride[i], dilation[i]);
    const auto reach = [&](int64_t tap) { return phase + padding[i] - tap * dilation[i]; };
    int64_t last = weights.extent(axis + 1) - 1;
    while (last >= 0 && reach(last) % stride[i] != 0) --last;
    const int64_t tap_step = stride[i] / shared, taps = last / tap_step + 1;
    const int64_t begin = reach(last) / stride[i];
    const int64_t end = begin + count + (taps - 1) * (dilation[i] / shared);
    const int64_t first = std::max<int64_t>(begin, 0), limit = std::min(end, x.extent(axis));
    if (last < 0 || first >= limit) {
      Shape shape{x.extent(0), weights.extent(0) * weights.extent(1)};
      for (size_t j = 0; j < stride.size(); ++j) {
        shape.push_back(j <= i ? ceil_div(extents[j], stride[j]) : extents[j]);
      }
      return x.builder->fill(0.0, compute_type(x.dtype()), shape);
    }
    conv.stride.push_back(1);
    conv.dilation.push_back(dilation[i] / shared);
    conv.pad_before.push_back(first - begin);
    conv.pad_after.push_back(end - limit);
    return from_axis(slice(x, axis, first, limit - first),
                     slice(weights, axis + 1, last, taps, -tap_step), conv);
  }
};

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
  return plan.from_axis(x, transpose(weights, 1, 2), {});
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

Strides result_strides(Ref x, Ref weight, int64_t groups, const Shape& shape) {
  Strides plain = contiguous_strides(shape);
  // Volumes stay channels-last only in oneDNN, which eager does not call for small work.
  constexpr int64_t kSmall = 20480;
  const bool small = groups == 1 && x.extent(0) == 1 && numel(x.shape()) <= kSmall &&
                     std::min(weight.extent(-1), weight.extent(-2)) <= 3;
  if (x.rank() == 5 && (small || x.dtype() != DType::F32)) return plain;
  Strides strides = image_strides(weight.geometry(), shape);
  const bool copied = x.rank() == 3 && !is_contiguous(x.geometry());
  return strides != plain || copied ? strides : image_strides(x.geometry(), shape);
}

Returns convolution(const Site& call) {
  const Ref weight = call.tensor("weight");
  const std::optional<Ref> bias = call.optional_tensor("bias");
  const DType dtype = expect_float(expect_same_dtype({call.self(), weight, bias.value_or(weight)}));
  const bool general = call.op().find("convolution") != std::string_view::npos;
  const bool batched = general || call.self().rank() == weight.rank();
  const Ref x = batched ? call.self() : unsqueezed(call.self(), 0);
  decline_unless(x.rank() == weight.rank() && x.rank() >= 3 && x.rank() <= 5 &&
                     (general || x.rank() == call.spatial_rank() + 2),
                 "the shapes ", Listed{x.shape()}, " and ", Listed{weight.shape()}, " do not fit");
  decline_unless(!weight.empty() && numel(without_axes(x.shape(), {0})) > 0, "an axis is empty");
  const int64_t groups = call.integer("groups");
  decline_unless(groups > 0 && weight.extent(0) % groups == 0,
                 "the groups do not divide the weights");

  const op::Conv conv = window_of(call, weight);
  const Value weights = regroup(weight.value(), 0, 1, {groups, weight.extent(0) / groups});
  const bool is_transposed = call.flag("transposed", call.op().starts_with("conv_transpose"));
  decline_unless(
      std::ranges::all_of(call.integers("output_padding"), [](int64_t n) { return n >= 0; }),
      "the output padding is negative");
  Value result = is_transposed ? transposed(call, x.value(), weights, conv)
                               : call.builder().add(conv, {x.value(), weights});
  if (bias) result = result + per_channel(*channel_vector(bias, result.extent(1)), result.rank());
  Strides strides = result_strides(x, weight, groups, result.shape());
  if (batched) return call.fresh(result, dtype, strides);
  return call.fresh(select(result, 0, 0), dtype, without_axes(strides, {0}));
}

}  // namespace

void add_convolution_rules(Rules& rules) {
  rules.add("_convolution convolution _convolution_mode", "default deprecated", convolution);
  rules.add("conv1d conv2d conv3d", "default padding", convolution);
  rules.add("conv_transpose1d conv_transpose2d conv_transpose3d", "default input", convolution);
}

}  // namespace glow::aten
