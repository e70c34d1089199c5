// Resizing, one axis at a time, and sampling at the points of a grid.
#include <array>
#include <cmath>

#include "torch_glow/aten/pointwise.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

using enum ScalarOp;

enum class Filter : uint8_t { Nearest, NearestExact, Linear, Cubic };

// One of the elements that a sample mixes. Its place is a whole number of a float type.
struct Tap {
  Value place, weight;
};

// Keys' cubic kernel, for distances up to 1 and from 1 to 2.
Value cubic_near(Value d, double a) { return ((a + 2) * d - (a + 3)) * d * d + 1; }
Value cubic_far(Value d, double a) { return ((a * d - 5 * a) * d + 8 * a) * d - 4 * a; }

// For a sample that lies `t` beyond the element `below`.
std::vector<Tap> taps_of(Filter filter, Value below, Value t) {
  if (filter == Filter::Linear) return {{below, 1 - t}, {below + 1, t}};
  constexpr double kSharpness = -0.75;
  return {{below - 1, cubic_far(t + 1, kSharpness)},
          {below, cubic_near(t, kSharpness)},
          {below + 1, cubic_near(1 - t, kSharpness)},
          {below + 2, cubic_far(2 - t, kSharpness)}};
}

struct Resize {
  Filter filter = Filter::Nearest;
  bool align_corners = false, antialias = false;
  Shape sizes;
  std::vector<double> factors;  // Not positive where only the size is given.

  // The distance between samples, in input elements, rounded as eager rounds it.
  Value step(Value x, int64_t axis, DType dtype) const {
    const int64_t size = sizes[axis - 2], corners = align_corners ? 1 : 0;
    const double factor = factors[axis - 2];
    if (size == corners) return x.builder->fill(0.0, dtype);
    if (!align_corners && factor > 0) return x.builder->fill(1 / factor, dtype);
    return x.builder->fill(
        static_cast<double>(x.extent(axis) - corners) / static_cast<double>(size - corners), dtype);
  }

  // The last axis needs gathers, so it goes when there are fewest rows. Without smoothing, all axes
  // share a kernel, and keep eager's order.
  Axes order(const Shape& shape) const {
    Axes axes;
    for (int64_t axis = std::ssize(shape) - 1; axis >= 2; --axis) {
      const bool goes_first = antialias && sizes[axis - 2] < shape[axis];
      axes.insert(goes_first ? axes.begin() : axes.end(), axis);
    }
    return axes;
  }

  Value samples(Value x, int64_t axis, DType dtype) const {
    return cast(x.builder->iota(sizes[axis - 2]), dtype);
  }

  Value nearest(Value x, int64_t axis) const {
    const int64_t extent = x.extent(axis), size = sizes[axis - 2], times = size / extent;
    const double factor = factors[axis - 2];
    const bool whole = size % extent == 0 && (factor <= 0 || factor == static_cast<double>(times));
    // Beyond this, eager's rounded step may pick a neighbour.
    constexpr int64_t kExactTimes = 32;
    if (whole && times <= kExactTimes) return repeated(x, axis, times, true);
    decline_unless(filter == Filter::NearestExact || (size != extent && size != 2 * extent) ||
                       sizes.size() == 1,
                   "PyTorch's kernels disagree on this scale factor");
    Value index = samples(x, axis, DType::F32);
    if (filter == Filter::NearestExact) index = index + 0.5;
    return take(x, axis, cast(index * step(x, axis, DType::F32), DType::I64));
  }

  Value interpolated(Value x, int64_t axis) const {
    const Value index = samples(x, axis, x.dtype()), distance = step(x, axis, x.dtype());
    Value source = align_corners ? index * distance : mul_add(index + 0.5, distance, -0.5);
    if (filter == Filter::Linear) source = maximum(source, 0);
    const Value below = minimum(floor(source), x.extent(axis) - 1);
    std::optional<Value> sum;
    for (const auto& [place, weight] : taps_of(filter, below, clamp(source - below, 0, 1))) {
      const Value picked = take(x, axis, cast(place, DType::I64)),
                  share = along(weight, axis, x.rank());
      sum = sum ? mul_add(picked, share, *sum) : picked * share;
    }
    return *sum;
  }

  // The filter widens with the step, so that every input element counts.
  Value smoothed(Value x, int64_t axis) const {
    const double distance = as_double(*known_element(step(x, axis, x.dtype())));
    const double stretch = std::max(distance, 1.0),
                 reach = stretch * (filter == Filter::Linear ? 1 : 2);
    const Value centre = unsqueeze((samples(x, axis, x.dtype()) + 0.5) * distance, 1);
    const Value offsets =
        cast(x.builder->iota(2 * static_cast<int64_t>(std::ceil(reach)) + 1), x.dtype());
    const Value places = maximum(floor(centre - reach + 0.5), 0) + offsets;
    const Value inside = lt(places, minimum(floor(centre + reach + 0.5), x.extent(axis)));
    const Value d = abs((places - centre + 0.5) / stretch);
    const Value curve = filter == Filter::Linear ? maximum(1 - d, 0)
                                                 : where(lt(d, 1), cubic_near(d, -0.5),
                                                         where(lt(d, 2), cubic_far(d, -0.5), 0));
    const Value weights = where(inside, curve, 0), total = reduce(Add, weights, {1});
    const auto spread = [&](Value table) {
      return regroup(table, 2, 0, Shape(x.rank() - axis - 1, 1));
    };
    const Value picked = where(spread(inside), take(x, axis, cast(places, DType::I64)), 0);
    const Value terms = picked * spread(where(eq(total, 0), 0, weights / total));
    return select(reduce(Add, terms, {axis + 1}), axis + 1, 0);
  }
};

Returns resized(const Site& call, const Resize& resize) {
  const Ref x = call.self();
  decline_unless(
      x.rank() == std::ssize(resize.sizes) + 2 && numel(without_axes(x.shape(), {0})) > 0,
      "the sizes ", Listed{resize.sizes}, " do not suit the shape ", Listed{x.shape()});
  const bool nearest = resize.filter <= Filter::NearestExact;
  if (!nearest || (x.dtype() != DType::U8 && !x.quantization())) expect_float(x.dtype());
  decline_unless(!is_half(x.dtype()) || !resize.antialias, "it is not defined for ", x.dtype());
  Value result = nearest ? x.value() : x.computed();
  for (int64_t axis : resize.order(x.shape())) {
    const int64_t size = resize.sizes[axis - 2];
    decline_unless(size > 0, "an output size is not positive");
    if (nearest) {
      result = resize.nearest(result, axis);
    } else if (size != x.extent(axis) || (resize.filter == Filter::Cubic && !resize.antialias)) {
      result = resize.antialias ? resize.smoothed(result, axis) : resize.interpolated(result, axis);
    }
  }
  return call.fresh(result, x.dtype(), suggested_format(x.geometry()));
}

Filter filter_named(std::string_view name) {
  const auto has = [&](std::string_view part) { return name.find(part) != std::string_view::npos; };
  if (has("nearest")) return has("exact") ? Filter::NearestExact : Filter::Nearest;
  return has("cubic") ? Filter::Cubic : Filter::Linear;
}

Shape scaled_sizes(Ref x, const std::vector<double>& factors) {
  Shape sizes;
  for (double factor : factors) {
    const double size = static_cast<double>(x.extent(std::ssize(sizes) + 2)) * factor;
    decline_unless(size >= 1 && size < INT32_MAX, "a scale factor is out of range");
    sizes.push_back(static_cast<int64_t>(size));
  }
  return sizes;
}

Returns upsample(const Site& call) {
  const int64_t spatial = call.spatial_rank();
  Resize resize{filter_named(call.op()), call.flag("align_corners"), call.op().ends_with("_aa"),
                call.integers("output_size"), call.reals("scale_factors")};
  decline_unless(call.has("output_size") != call.has("scale_factors"),
                 "expected either sizes or scale factors");
  if (call.has("scale_factors")) {
    resize.sizes = scaled_sizes(call.self(), resize.factors);
  } else {
    constexpr std::array kNames{"scales_d", "scales_h", "scales_w"};
    for (int64_t i = 0; i < spatial; ++i) {
      resize.factors.push_back(call.real(spatial == 1 ? "scales" : kNames[3 - spatial + i], 0));
    }
  }
  decline_unless(std::ssize(resize.sizes) == spatial, "expected ", spatial, " output sizes");
  return resized(call, resize);
}

class GridSampler {
 public:
  explicit GridSampler(const Site& call)
      : x_(call.self().value()),
        grid_(call.tensor("grid").computed()),
        mode_(call.integer("interpolation_mode")),
        padding_(call.integer("padding_mode")),
        align_corners_(call.flag("align_corners")) {
    const int64_t rank = x_.rank();
    decline_unless((rank == 4 || rank == 5) && grid_.rank() == rank &&
                       grid_.extent(0) == x_.extent(0) && grid_.extent(rank - 1) == rank - 2 &&
                       numel(x_.shape()) > 0,
                   "the grid does not suit the input");
    decline_unless(mode_ >= Bilinear && mode_ <= (rank == 4 ? Bicubic : Nearest) &&
                       padding_ >= Zeros && padding_ <= Reflection,
                   "the modes are not supported");
    shape_ = regroup(select(grid_, rank - 1, 0), 1, 0, {1}).shape();
    shape_[1] = x_.extent(1);
    for (int64_t axis = 2; axis < rank; ++axis) taps_.push_back(taps_along(axis));
  }

  // The weighted sum over the axes for which no place is chosen yet.
  Value sample(std::vector<Value> places = {}) const {
    if (places.size() == taps_.size()) return element(places);
    std::optional<Value> sum;
    const std::vector<Tap>& taps = taps_[places.size()];
    places.emplace_back();
    for (const auto& [place, weight] : taps) {
      places.back() = place;
      sum = sum ? mul_add(sample(places), weight, *sum) : sample(places) * weight;
    }
    return *sum;
  }

 private:
  enum Mode : uint8_t { Bilinear, Nearest, Bicubic };
  enum Padding : uint8_t { Zeros, Border, Reflection };

  Value padded(Value place, int64_t extent) const {
    if (padding_ == Reflection && extent > 1) {
      const double low = align_corners_ ? 0 : -0.5;
      const int64_t period = 2 * (align_corners_ ? extent - 1 : extent);
      const Value distance = abs(place - low), rest = distance - floor(distance / period) * period;
      place = minimum(rest, period - rest) + low;
    }
    return padding_ == Zeros ? place : where(gt(place, 0), minimum(place, extent - 1), 0);
  }

  std::vector<Tap> taps_along(int64_t axis) const {
    const int64_t extent = x_.extent(axis), last = x_.rank() - 1;
    const Value unit = unsqueeze(select(grid_, last, last - axis), 1) + 1;
    const double half = static_cast<double>(extent) / 2;
    Value source = align_corners_ ? unit * (half - 0.5) : mul_add(unit, half, -0.5);
    if (mode_ != Bicubic) source = padded(source, extent);
    if (mode_ == Nearest) return {{apply(Round, source), x_.builder->fill(1.0, source.dtype())}};
    const Value below = floor(source);
    std::vector<Tap> taps =
        taps_of(mode_ == Bicubic ? Filter::Cubic : Filter::Linear, below, source - below);
    if (mode_ == Bicubic) {
      for (Tap& tap : taps) tap.place = padded(tap.place, extent);
    }
    return taps;
  }

  // 0 outside the input.
  Value element(const std::vector<Value>& places) const {
    std::vector<Value> operands{x_};
    Axes axes{0, 1};
    std::optional<Value> inside;
    for (Value place : places) {
      const Value within = ge(place, 0) & lt(place, x_.extent(std::ssize(axes)));
      inside = inside ? *inside & within : within;
      operands.push_back(broadcast(cast(place, DType::I64), shape_));
      axes.push_back(op::kIndexed);
    }
    return where(*inside, cast(x_.builder->add(op::Gather{axes}, operands), grid_.dtype()), 0);
  }

  Value x_, grid_;
  int64_t mode_, padding_;
  bool align_corners_;
  Shape shape_;
  std::vector<std::vector<Tap>> taps_;
};

Returns grid_sampler(const Site& call) {
  const DType dtype = expect_float(expect_same_dtype({call.self(), call.tensor("grid")}));
  decline_unless(call.op() == "grid_sampler" || call.self().rank() == call.spatial_rank() + 2,
                 "the input has another rank");
  return call.fresh(GridSampler(call).sample(), dtype);
}

}  // namespace

void add_resampling_rules(Rules& rules) {
  rules.add(
      "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d "
      "_upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d "
      "upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa",
      "default vec", upsample);

  rules.add("grid_sampler grid_sampler_2d grid_sampler_3d", "default", grid_sampler);
}

}  // namespace glow::aten
