// Operators that copy elements to other places: joining, repeating, shifting and padding.
#include <algorithm>

#include "torch_glow/aten/rules.h"
#include "torch_glow/aten/views.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

Ref joined(const Site& call, std::vector<Ref> parts, int64_t axis) {
  DType dtype = DType::Bool;
  MemoryFormat format = suggested_format(parts[0].geometry());
  for (Ref x : parts) {
    decline_unless(x.rank() > 0, "0-dim tensors cannot be concatenated");
    dtype = promote(dtype, x.dtype());
    if (suggested_format(x.geometry()) != format) format = MemoryFormat::Contiguous;
  }
  // An empty vector goes with tensors of any shape.
  std::erase_if(parts, [](Ref x) { return x.shape() == Shape{0}; });
  if (parts.empty()) return call.fresh(call.builder().iota(0), dtype);
  std::vector<Value> values;
  values.reserve(parts.size());
  for (Ref x : parts) values.push_back(x.to(dtype));
  return call.fresh(concat(values, wrap_axis(axis, parts[0].rank())), dtype, format);
}

Returns stack_rule(const Site& call) {
  std::vector<Ref> parts = call.tensors("tensors");
  Shape shape = parts[0].shape();
  const int64_t axis = wrap_axis(call.integer("dim"), std::ssize(shape) + 1);
  for (Ref x : parts) decline_unless(x.shape() == shape, "the tensors differ in shape");
  // Where it can, eager joins along an axis that exists, and so keeps channels last.
  if (axis == std::ssize(shape)) {
    for (Ref& x : parts) x = unsqueezed(x, axis);
  }
  shape.insert(shape.begin() + axis, std::ssize(parts));
  return reshaped(call, joined(call, parts, axis), shape);
}

Returns differences(const Site& call) {
  const Ref self = call.self();
  const int64_t axis = wrap_axis(call.integer("dim"), self.rank()), order = call.integer("n");
  decline_unless(self.rank() > 0 && order > 0, "expected an axis and a positive order");
  std::vector<Ref> parts{self};
  if (call.has("prepend")) parts.insert(parts.begin(), call.tensor("prepend"));
  if (call.has("append")) parts.push_back(call.tensor("append"));
  for (Ref part : parts) decline_unless(part.rank() == self.rank(), "the ranks differ");
  Ref x = parts.size() == 1 ? self : joined(call, parts, axis);
  decline_unless(order <= x.extent(axis), "the axis is too short");
  for (int64_t i = 0; i < order; ++i) {
    const int64_t count = x.extent(axis) - 1;
    const Ref later = sliced(x, axis, 1, count), earlier = sliced(x, axis, 0, count);
    const ScalarOp op = x.dtype() == DType::Bool ? ScalarOp::Xor : ScalarOp::Sub;
    x = call.elementwise(map(op, {later.computed(), earlier.computed()}), x.dtype(),
                         {later, earlier});
  }
  return x;
}

Returns repeat(const Site& call) {
  const Ref x = call.self();
  Shape times = call.integers(call.op() == "tile" ? "dims" : "repeats");
  while (call.op() == "tile" && std::ssize(times) < x.rank()) times.insert(times.begin(), 1);
  decline_unless(std::ssize(times) >= x.rank(), "there are fewer repeats than axes");
  Value result = with_rank(x.value(), std::ssize(times));
  for (int64_t axis = 0; axis < result.rank(); ++axis) {
    result = repeated(result, axis, times[axis], false);
  }
  return call.fresh(result, x.dtype());
}

// The operand and the axis named, or else the flattened operand and 0.
std::pair<Value, int64_t> line_of(const Site& call) {
  const Ref x = call.self();
  if (!call.has("dim")) return {reshape(x.value(), {numel(x.shape())}), 0};
  decline_unless(x.rank() > 0, "a 0-dim tensor has no axis");
  return {x.value(), wrap_axis(call.integer("dim"), x.rank())};
}

Returns repeat_interleave(const Site& call) {
  const auto [x, axis] = line_of(call);
  const Value result = repeated(x, axis, call.integer("repeats"), true);
  decline_unless(call.integer("output_size", result.extent(axis)) == result.extent(axis),
                 "the output size is wrong");
  return call.fresh(result, x.dtype());
}

Returns flip_rule(const Site& call) {
  const Ref x = call.self();
  Value result = x.value();
  for (int64_t axis : wrap_axes(call.integers("dims"), x.rank())) {
    if (x.rank() > 0) result = flip(result, axis);
  }
  return call.fresh_like(result, x);
}

Value rolled(Value x, int64_t axis, int64_t shift) {
  const int64_t extent = x.extent(axis), start = (extent - shift % extent) % extent;
  if (start == 0) return x;
  return concat({slice(x, axis, start, extent - start), slice(x, axis, 0, start)}, axis);
}

Returns roll(const Site& call) {
  const Ref x = call.self();
  const Shape shifts = call.integers("shifts"), axes = call.integers("dims");
  decline_unless(shifts.size() == std::max<size_t>(axes.size(), 1), "expected a shift per axis");
  if (x.empty()) return call.fresh_like(x.value(), x);
  if (axes.empty()) {
    const Value flat = reshape(x.value(), {numel(x.shape())});
    return call.fresh(reshape(rolled(flat, 0, shifts[0]), x.shape()), x.dtype());
  }
  decline_unless(x.rank() > 0, "a 0-dim tensor has no axis");
  Value result = x.value();
  MemoryFormat format = suggested_format(x.geometry());
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t axis = wrap_axis(axes[i], x.rank());
    result = rolled(result, axis, shifts[i]);
    // Eager then joins an empty part, which has no format.
    if (shifts[i] % x.extent(axis) == 0) format = MemoryFormat::Contiguous;
  }
  return call.fresh(result, x.dtype(), format);
}

// Pads the axes from `axis` on with copies of their own elements. Every piece that is joined is a
// view of the source, so that no element is copied twice.
Value extended(Value x, int64_t axis, const Shape& before, const Shape& after,
               std::string_view mode) {
  if (axis == x.rank()) return x;
  const int64_t first = std::max<int64_t>(before[axis], 0),
                last = std::max<int64_t>(after[axis], 0);
  const int64_t cropped = first - before[axis], total = x.extent(axis) + before[axis] + after[axis];
  // Circular padding crops first, and the other modes last.
  const bool circular = mode == "circular";
  if (circular) x = slice(x, axis, cropped, total - first - last);
  const int64_t extent = x.extent(axis), most = std::max(first, last);
  decline_unless(total > 0 && extent > 0 && (mode == "replicate" || most <= extent - !circular),
                 "the padding is too wide");
  const auto border = [&](int64_t count, bool leading) {
    if (circular) return slice(x, axis, leading ? extent - count : 0, count);
    if (mode == "reflect") return slice(x, axis, leading ? count : extent - 2, count, -1);
    return slice(x, axis, leading ? 0 : extent - 1, count, 0);
  };
  std::vector<Value> parts{x};
  if (first > 0) parts.insert(parts.begin(), border(first, true));
  if (last > 0) parts.push_back(border(last, false));
  for (Value& part : parts) part = extended(part, axis + 1, before, after, mode);
  return slice(concat(parts, axis), axis, circular ? 0 : cropped, total);
}

Returns pad_rule(const Site& call) {
  const Ref x = call.self();
  const std::string mode = call.string("mode", call.op().starts_with("reflection")    ? "reflect"
                                               : call.op().starts_with("replication") ? "replicate"
                                                                                      : "constant");
  const Shape amounts = call.integers(call.has("pad") ? "pad" : "padding");
  const int64_t count = std::ssize(amounts) / 2, rest = x.rank() - count;
  decline_unless(amounts.size() % 2 == 0 && rest >= 0, "expected two amounts per padded axis");
  Shape before(x.rank()), after(x.rank());
  for (int64_t i = 0; i < count; ++i) {
    before.end()[-1 - i] = amounts[2 * i];
    after.end()[-1 - i] = amounts[2 * i + 1];
  }
  const MemoryFormat format = suggested_format(x.geometry());
  if (mode == "constant") {
    const Scalar border = checked(call.scalar("value", int64_t{0}), x.dtype());
    const Value result = pad_or_crop(x.value(), before, after, border);
    if (std::ranges::any_of(amounts, [](int64_t amount) { return amount > 0; })) {
      return call.fresh(result, x.dtype(), format);
    }
    return call.fresh(result, x.dtype(), preserved_strides({result.shape(), x.strides()}));
  }
  decline_unless(mode == "reflect" || mode == "replicate" || mode == "circular",
                 "there is no padding mode ", mode);
  decline_unless(count >= 1 && count <= 3 && (rest == 1 || rest == 2) &&
                     call.real("value", 0) == 0 &&
                     (call.has("mode") || count == call.spatial_rank()) &&
                     (mode == "circular" || (x.dtype() != DType::Bool && x.extent(rest - 1) > 0)),
                 "this padding does not suit ", x.value().node().type);
  const Value result = extended(x.value(), rest, before, after, mode);
  return call.fresh(result, x.dtype(), mode == "circular" ? MemoryFormat::Contiguous : format);
}

Returns triangle(const Site& call) {
  const Value x = call.self().value();
  decline_unless(x.rank() >= 2, "expected matrices");
  const Value offset = positions(x, x.rank() - 1) - positions(x, x.rank() - 2);
  const int64_t diagonal = call.integer("diagonal");
  return call.fresh(where(call.op() == "triu" ? ge(offset, diagonal) : le(offset, diagonal), x, 0),
                    x.dtype());
}

// Splits the last three axes into five, reorders those, and merges them into three again.
Returns shuffled(const Site& call, const Shape& split, const Axes& order, const Shape& merged) {
  const Ref x = call.self();
  const int64_t batch = x.rank() - 3;
  Axes axes = all_axes(batch);
  for (int64_t axis : order) axes.push_back(batch + axis);
  const Value result =
      regroup(permute(regroup(x.value(), batch, 3, split), axes), batch, 5, merged);
  return call.fresh(result, x.dtype(), suggested_format(x.geometry()));
}

Returns pixel_shuffle(const Site& call) {
  const Ref x = call.self();
  const bool up = call.op() == "pixel_shuffle";
  const int64_t r = call.integer(up ? "upscale_factor" : "downscale_factor");
  const int64_t c = x.extent(-3), h = x.extent(-2), w = x.extent(-1);
  decline_unless(r > 0 && r < INT32_MAX && (up ? c % (r * r) == 0 : h % r == 0 && w % r == 0),
                 "the factor does not divide the shape");
  if (up)
    return shuffled(call, {c / r / r, r, r, h, w}, {0, 3, 1, 4, 2}, {c / r / r, h * r, w * r});
  return shuffled(call, {c, h / r, r, w / r, r}, {0, 2, 4, 1, 3}, {c * r * r, h / r, w / r});
}

Returns channel_shuffle(const Site& call) {
  const Ref x = call.self();
  const int64_t groups = call.integer("groups");
  decline_unless(x.rank() > 2 && !x.empty() && groups > 0 && x.extent(1) % groups == 0,
                 "the groups do not divide the channels");
  const Value split = regroup(x.value(), 1, 1, {groups, x.extent(1) / groups});
  return call.fresh(reshape(transpose(split, 1, 2), x.shape()), x.dtype(),
                    suggested_format(x.geometry()));
}

}  // namespace

void add_rearrangement_rules(Rules& rules) {
  rules.add("cat concat concatenate", "default", [](const Site& call) {
    return joined(call, call.tensors("tensors"), call.integer("dim"));
  });
  rules.add("stack", "default", stack_rule);
  rules.add("diff", "default", differences);
  rules.add("repeat tile", "default", repeat);
  rules.add("repeat_interleave", "self_int", repeat_interleave);
  rules.add("flip", "default", flip_rule);
  rules.add("roll", "default", roll);
  rules.add(
      "pad constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d "
      "replication_pad1d replication_pad2d replication_pad3d",
      "default", pad_rule);
  rules.add_with_in_place("triu tril", "default", triangle);
  rules.add("pixel_shuffle pixel_unshuffle", "default", pixel_shuffle);
  rules.add("channel_shuffle", "default", channel_shuffle);
}

}  // namespace glow::aten
