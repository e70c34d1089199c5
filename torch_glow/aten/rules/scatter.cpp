// Writes at indices that are data.
#include <algorithm>

#include "torch_glow/aten/indices.h"
#include "torch_glow/aten/pointwise.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

using enum ScalarOp;

// How updates meet what is there, in the words of scatter_reduce. Empty if they replace it.
std::string reduction_of(const Site& call) {
  if (call.op().ends_with("_add")) return "sum";
  if (!call.has("reduce")) return "";
  std::string name = call.string("reduce");
  if (call.op() == "scatter") {
    decline_unless(name == "add" || name == "multiply", "there is no reduction ", name);
    return name == "add" ? "sum" : "prod";
  }
  decline_unless(name == "prod" || name == "mean" || name == "amax" || name == "amin" ||
                     (name == "sum" && call.op() == "scatter_reduce"),
                 "there is no reduction ", name);
  return name;
}

// The call's first argument, updated along an axis.
Value updated(const Site& call, int64_t axis, Value places, Value updates) {
  const Ref self = call.self();
  const std::string reduction = reduction_of(call);
  if (reduction.empty()) {
    return reshape(scatter_along(at_least_1d(self.value()), axis, places, updates, {}),
                   self.shape());
  }
  const DType dtype = compute_type(self.dtype());
  const ScalarOp combine = fold_for(reduction == "prod"   ? Mul
                                    : reduction == "amax" ? Max
                                    : reduction == "amin" ? Min
                                                          : Add,
                                    dtype);
  const auto filled = [&](Scalar value, Value like) {
    return call.builder().fill(value, dtype, like.shape());
  };
  const bool include_self = call.flag("include_self", true);
  Value base = at_least_1d(self.computed());
  if (!include_self)
    base = scatter_along(base, axis, places, filled(neutral(combine, dtype), updates), {});
  Value result = scatter_along(base, axis, places, cast(updates, dtype), combine);
  if (reduction == "mean") {
    const Value counts = maximum(
        scatter_along(filled(include_self, base), axis, places, filled(1.0, updates), Add), 1);
    const Value quotient = result / counts;
    result = is_float(dtype) ? quotient : quotient - cast(lt(result, quotient * counts), dtype);
  }
  return reshape(result, self.shape());
}

Returns scatter(const Site& call) {
  const Ref self = call.self(), index = call.tensor("index");
  const int64_t axis = wrap_axis(call.integer("dim"), self.rank());
  const std::optional<Ref> source = call.optional_tensor("src");
  expect_same_dtype({self, source.value_or(self)});
  reduction_of(call);
  if (index.empty()) return call.fresh(self.value(), self.dtype());
  const Value places = at_least_1d(checked_index(index, at_least_1d(self.value()).extent(axis)));
  Value updates = source ? at_least_1d(source->value())
                         : broadcast(call.filler("value", self.dtype()), places.shape());
  decline_unless(
      places.rank() == std::max<int64_t>(self.rank(), 1) && updates.rank() == places.rank(),
      "the index and the source have another rank");
  for (int64_t i = 0; i < places.rank(); ++i) updates = slice(updates, i, 0, places.extent(i));
  return call.fresh(updated(call, axis, places, updates), self.dtype());
}

// index_add, index_copy, index_reduce and index_fill.
Returns update_slices(const Site& call) {
  const Ref self = call.self(), index = call.tensor("index");
  const int64_t axis = wrap_axis(call.integer("dim"), self.rank());
  const bool fills = call.op() == "index_fill";
  decline_unless(index.rank() <= 1, "the index is no vector");
  decline_unless(index.dtype() == DType::I64 || !reduction_of(call).empty(),
                 "the index is not of i64");
  Shape shape = at_least_1d(self.value()).shape();
  const Value places =
      along((fills ? wrapped_index : checked_index)(index, shape[axis]), axis, std::ssize(shape));
  shape[axis] = numel(index.shape());
  if (fills) {
    const Value filler = broadcast(call.filler("value", self.dtype()), shape);
    return call.fresh_like(updated(call, axis, places, filler), self);
  }
  const Ref source = call.tensor("source");
  decline_unless(expect_same_dtype({self, source}) != DType::Bool || call.op() != "index_reduce" ||
                     (self.rank() > 1 && call.flag("include_self")),
                 "it is not defined for bool");
  Value updates = at_least_1d(source.value());
  decline_unless(
      updates.shape() == shape && (source.rank() == self.rank() || call.op() == "index_copy"),
      "expected a source of the shape ", Listed{shape});
  if (call.real("alpha", 1) != 1) {
    const Value factor = cast(call.filler("alpha", self.dtype()), compute_type(self.dtype()));
    updates = cast(numeric(at_least_1d(source.computed())) * numeric(factor), self.dtype());
  }
  return call.fresh(updated(call, axis, places, updates), self.dtype());
}

// x[mask] = value, where the value is the same wherever the mask holds.
Value put_masked(const Site& call, Ref mask, int64_t axis) {
  const Ref x = call.self(), values = call.tensor("values");
  const int64_t trailing = x.rank() - axis - mask.rank();
  decline_unless(trailing >= 0 && mask.rank() > 0 &&
                     std::equal(mask.shape().begin(), mask.shape().end(), x.shape().begin() + axis),
                 "the mask does not suit the shape ", Listed{x.shape()});
  decline_unless(
      values.rank() <= trailing || (values.rank() == trailing + 1 && values.extent(0) == 1),
      "the shape depends on a mask's data");
  const Value chosen = regroup(mask.value(), mask.rank(), 0, Shape(trailing, 1));
  Value next = broadcast(values.value(), x.shape());
  if (call.flag("accumulate")) {
    next = cast(numeric(x.computed()) + numeric(values.computed()), x.dtype());
  }
  return where(chosen, next, x.value());
}

Returns index_put(const Site& call) {
  const Ref x = call.self(), values = call.tensor("values");
  const DType dtype = expect_same_dtype({x, values});
  const std::vector<std::optional<Ref>> indices = call.optional_tensors("indices");
  const auto present = [](const std::optional<Ref>& index) { return index.has_value(); };
  const auto first = std::ranges::find_if(indices, present);
  if (std::ranges::count_if(indices, present) == 1 && (*first)->dtype() == DType::Bool) {
    return call.fresh_like(put_masked(call, **first, first - indices.begin()), x);
  }
  const AdvancedIndex index = advanced_index(x, indices);
  const bool adds = call.flag("accumulate");
  const DType wide = adds ? compute_type(dtype) : dtype;
  std::vector<Value> operands{x.to(wide), broadcast(values.to(wide), index.operands[0].shape())};
  operands.insert(operands.end(), index.operands.begin(), index.operands.end());
  const op::Scatter put{index.axes, adds ? std::optional(fold_for(Add, wide)) : std::nullopt};
  return call.fresh_like(call.builder().add(put, operands), x);
}

Returns masked_scatter(const Site& call) {
  const Ref x = call.self(), mask = call.tensor("mask"), source = call.tensor("source");
  const DType dtype = expect_same_dtype({x, source});
  decline_unless(mask.dtype() == DType::Bool, "expected a bool mask, but got ", mask.dtype());
  const Shape shape = broadcast_shapes(x.shape(), mask.shape());
  const int64_t available = numel(source.shape());
  const Value chosen = broadcast(mask.value(), shape);
  const Value used =
      call.builder().add(op::Scan{Add, 0}, {reshape(cast(chosen, DType::I64), {numel(shape)})});
  require(le(used, available), "the source has too few elements");
  const Value next = take(reshape(source.value(), {available}), 0, reshape(used - 1, shape));
  return call.fresh(where(chosen, next, x.value()), dtype);
}

}  // namespace

void add_scatter_rules(Rules& rules) {
  rules.add_with_in_place("scatter", "src value reduce value_reduce", scatter);
  rules.add_with_in_place("scatter_add scatter_reduce", "default two", scatter);
  rules.add_with_in_place("index_add index_copy index_reduce", "default", update_slices);
  rules.add_with_in_place("index_fill", "int_Scalar int_Tensor", update_slices);
  rules.add_with_in_place("index_put _index_put_impl", "default hacked_twin", index_put);
  rules.add("_unsafe_index_put", "default hacked_twin", index_put);
  rules.add_with_in_place("masked_scatter", "default", masked_scatter);
}

}  // namespace glow::aten
