// Operators that round floats to a grid of integer codes, and give floats again.
#include "torch_glow/aten/pointwise.h"
#include "torch_glow/aten/quantization.h"
#include "torch_glow/ir/movement.h"
#include "torch_glow/ir/quantized.h"

namespace glow::aten {
namespace {

// Eager counts codes in float32, which is exact well past this.
constexpr int64_t kMostCode = 1 << 20;

struct Range {
  int64_t least, most;
};

// An F32 scale, and a zero point that is I32, or F32 if it may lie between two codes.
struct Grid {
  Value scale, zero_point;
};

Range range_of(const Site& call) {
  const Range range{call.integer("quant_min"), call.integer("quant_max")};
  decline_unless(range.least <= range.most, "quant_min is above quant_max");
  decline_unless(range.least >= -kMostCode && range.most <= kMostCode, "the codes are too wide");
  return range;
}

void require_code(const Site& call, Value zero_point) {
  const auto [least, most] = range_of(call);
  require(ge(zero_point, least) & le(zero_point, most), "the zero point is not one of the codes");
}

Value only_element(const Site& call, Site::Name name, DType dtype) {
  const Ref x = call.tensor(name);
  decline_unless(numel(x.shape()) == 1, name, " does not have one element");
  return reshape(x.to(dtype), {});
}

Value channel_elements(const Site& call, Site::Name name, int64_t axis, DType dtype) {
  const Ref x = call.self(), vector = call.tensor(name);
  decline_unless(
      axis >= 0 && axis < x.rank() && !vector.empty() && vector.shape() == Shape{x.extent(axis)},
      name, " does not have an element for each channel");
  return along(vector.to(dtype), axis, x.rank());
}

Grid tensor_grid(const Site& call) {
  if (call.is_tensor("scale")) {
    return {only_element(call, "scale", DType::F32), only_element(call, "zero_point", DType::I32)};
  }
  const Value zero_point = call.builder().fill(call.integer("zero_point"), DType::I64);
  require_code(call, zero_point);
  return {call.builder().fill(call.real("scale"), DType::F32),
          call.builder().fill(call.integer("zero_point"), DType::I32)};
}

Value channel_scales(const Site& call) {
  decline_unless(call.tensor("scale").dtype() == DType::F32, "the scale is not of float32");
  return channel_elements(call, "scale", call.integer("axis"), DType::F32);
}

Grid channel_grid(const Site& call) {
  const DType dtype = call.tensor("zero_point").dtype();
  decline_unless(dtype == DType::I32 || dtype == DType::F32, "the zero point is of ", dtype);
  const Value zero_point = channel_elements(call, "zero_point", call.integer("axis"), dtype);
  if (dtype == DType::I32) require_code(call, zero_point);
  return {channel_scales(call), zero_point};
}

Value nearest_code(Value zero_point, Range range) {
  return cast(clamp(apply(ScalarOp::Round, zero_point), range.least, range.most), DType::I32);
}

Grid learned_tensor_grid(const Site& call) {
  decline_unless(call.tensor("scale").rank() > 0 && call.tensor("zero_point").rank() > 0,
                 "a parameter has no axis");
  return {only_element(call, "scale", DType::F32),
          nearest_code(only_element(call, "zero_point", DType::F32), range_of(call))};
}

Grid learned_channel_grid(const Site& call) {
  const Value zero_point = channel_elements(call, "zero_point", call.integer("axis"), DType::F32);
  return {channel_scales(call), nearest_code(zero_point, range_of(call))};
}

// What the fused operator derives, on every call, from the extremes that its observer has seen.
Grid grid_between(Value low, Value high, Range range, bool symmetric) {
  const auto wide = [](Value x) { return cast(x, DType::F64); };
  const int64_t steps = range.most - range.least, half = steps / 2;
  const Value centred = lt(low, 0) & gt(high, 0);
  if (symmetric) {
    const Value step = wide(maximum(abs(low / (half + 1)), abs(high / half)));
    low = where(centred, cast(step * -(half + 1), DType::F32), low);
    high = where(centred, cast(step * half, DType::F32), high);
  }
  low = minimum(low, 0);
  high = maximum(high, 0);
  Value fitted = cast((wide(high) - wide(low)) / steps, DType::F32);
  fitted = where(eq(1 / fitted, kInfinity), kScaleOfNoRange, fitted);
  const Value scale = maximum(fitted, kLeastScale), stretch = scale / fitted;
  const Value below = wide(low * stretch) / wide(scale), above = wide(high * stretch) / wide(scale);
  Value zero_point = where(lt(std::abs(range.least) - below, std::abs(range.most) + above),
                           range.least - below, range.most - above);
  if (symmetric)
    zero_point = where(centred, static_cast<double>(range.least + range.most) / 2, zero_point);
  return {scale, nearest_code(zero_point, range)};
}

Quantized codes_of(const Site& call, const Grid& grid, Range range) {
  const DType dtype = expect_float(call.self().dtype());
  const Value x = call.self().computed();
  const bool between = is_float(grid.zero_point.dtype());
  const Rounding rounding = between ? Rounding::AfterShift : Rounding::ThenShift;
  if (dtype != DType::F64)
    return quantize(x, grid.scale, grid.zero_point, range.least, range.most, rounding);
  Value steps = x * cast(1 / grid.scale, dtype);
  if (!between) steps = apply(ScalarOp::Round, steps);
  return {to_codes(cast(steps, DType::F32), grid.zero_point, range.least, range.most, rounding),
          grid.scale, grid.zero_point};
}

Ref rounded(const Site& call, const Grid& grid) {
  const Quantized x = codes_of(call, grid, range_of(call));
  // Eager goes back to numbers in float32 if there is one scale, and otherwise in float64.
  const bool is_wide = grid.scale.rank() > 0 && call.self().dtype() == DType::F64;
  if (!is_wide && !is_float(grid.zero_point.dtype()))
    return call.fresh_like(dequantize(x), call.self());
  const Value steps = cast(x.codes, DType::F64) - cast(grid.zero_point, DType::F64);
  return call.fresh_like(steps * cast(grid.scale, DType::F64), call.self());
}

// With a mask of the elements that were not clamped.
Returns rounded_with_mask(const Site& call, const Grid& grid) {
  const Ref result = rounded(call, grid);
  const auto [least, most] = range_of(call);
  const Value codes = codes_of(call, grid, {least - 1, most + 1}).codes;
  return {result, call.fresh(ge(codes, least) & le(codes, most), DType::Bool, result.strides())};
}

// A call with the switch set the other way is left to PyTorch.
void require_switch(const Site& call, Site::Name name, bool on) {
  const Value is_on = ne(only_element(call, name, DType::I32), 0);
  require(on ? is_on : ~is_on, "it is compiled only to quantize, with its observer off");
}

Returns observed(const Site& call) {
  require_switch(call, "observer_on", false);
  require_switch(call, "fake_quant_on", true);
  const Range range = range_of(call);
  const Ref scale = call.tensor("scale"), zero_point = call.tensor("zero_point");
  const bool per_row = call.flag("per_row_fake_quant");
  const auto read = [&](Site::Name name) {
    return per_row ? channel_elements(call, name, call.integer("ch_axis"), DType::F32)
                   : only_element(call, name, DType::F32);
  };
  const Value low = read("running_min"), high = read("running_max");
  const Shape shape{numel(low.shape())};
  decline_unless(range.most - range.least > 1 && call.tensor("running_min").dtype() == DType::F32 &&
                     scale.value().node().type == TensorType{DType::F32, shape} &&
                     zero_point.value().node().type == TensorType{DType::I32, shape},
                 "its parameters are not those of an observer");
  require(le(low, high) & lt(high - low, kInfinity), "its observer has no finite range");
  const Grid grid = grid_between(low, high, range, call.flag("symmetric_quant"));
  const Ref result = rounded(call, grid);
  scale.write(reshape(grid.scale, shape));
  zero_point.write(reshape(grid.zero_point, shape));
  return result;
}

}  // namespace

void add_fake_quantize_rules(Rules& rules) {
  const auto plain = [](Grid (*grid)(const Site&)) -> Rule {
    return [=](const Site& call) { return rounded(call, grid(call)); };
  };
  const auto masked = [](Grid (*grid)(const Site&)) -> Rule {
    return [=](const Site& call) { return rounded_with_mask(call, grid(call)); };
  };
  rules.add("fake_quantize_per_tensor_affine", "default tensor_qparams", plain(tensor_grid));
  rules.add("fake_quantize_per_channel_affine", "default", plain(channel_grid));
  rules.add("_fake_quantize_learnable_per_tensor_affine", "default", plain(learned_tensor_grid));
  rules.add("_fake_quantize_learnable_per_channel_affine", "default", plain(learned_channel_grid));
  rules.add("fake_quantize_per_tensor_affine_cachemask", "default", masked(tensor_grid));
  rules.add("fake_quantize_per_channel_affine_cachemask", "default", masked(channel_grid));
  rules.add("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams", "default",
            masked([](const Site& call) {
              require_switch(call, "fake_quant_enabled", true);
              return tensor_grid(call);
            }));
  rules.add("fused_moving_avg_obs_fake_quant", "default", observed);
}

}  // namespace glow::aten
