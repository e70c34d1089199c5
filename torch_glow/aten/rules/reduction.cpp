// Reductions, scans and sorting.
#include <cmath>

#include "torch_glow/aten/layers.h"
#include "torch_glow/aten/pointwise.h"
#include "torch_glow/ir/composites.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

using enum ScalarOp;

// The operand and the axes that a call reduces: all of them if it names none.
struct Reduction {
  explicit Reduction(const Site& site) : call(site), x(site.self()) {
    decline_unless(x.rank() <= 64, "it takes at most 64 axes");
    axes = wrap_axes(call.integers("dim"), x.rank());
    if (axes.empty() || x.rank() == 0) axes = all_axes(x.rank());
  }

  int64_t count() const {
    int64_t count = 1;
    for (int64_t axis : axes) count *= x.extent(axis);
    return count;
  }

  void expect_elements() const { decline_unless(count() > 0, "there is nothing to reduce"); }
  Value fold(ScalarOp combine, Value operand) const { return reduce(combine, operand, axes); }

  // `folded` still has the axes.
  Ref result(Value folded, DType dtype) const {
    const bool keep = call.flag("keepdim");
    return call.fresh(keep ? folded : reshape(folded, without_axes(x.shape(), axes)), dtype);
  }

  const Site& call;
  Ref x;
  Axes axes;
};

DType sum_type(const Site& call) {
  return call.dtype(is_float(call.self().dtype()) ? call.self().dtype() : DType::I64);
}

Value without_nans(Value x) { return is_float(x.dtype()) ? where(is_nan(x), 0, x) : x; }

Returns total(const Site& call) {
  const Reduction r(call);
  const DType dtype = sum_type(call);
  Value terms = r.x.computed(dtype);
  if (call.op() == "nansum") terms = cast(cast(without_nans(r.x.computed()), dtype), terms.dtype());
  return r.result(r.fold(fold_for(call.op() == "prod" ? Mul : Add, dtype), terms), dtype);
}

Returns mean_rule(const Site& call) {
  const Reduction r(call);
  const DType dtype = expect_float(call.dtype(r.x.dtype()));
  return r.result(mean(r.x.computed(compute_type(dtype)), r.axes), dtype);
}

Returns variance(const Site& call) {
  const Reduction r(call);
  const DType dtype = expect_float(r.x.dtype());
  const double correction = call.real("correction", call.flag("unbiased", true));
  const auto [centre, biased] = moments(call, r.x.computed(), r.axes);
  const auto count = static_cast<double>(r.count());
  const Value squares = biased * (count / std::max(count - correction, 0.0));
  const Ref spread = r.result(call.op().starts_with("std") ? sqrt(squares) : squares, dtype);
  if (!call.op().ends_with("mean")) return spread;
  return {spread, r.result(centre, dtype)};
}

ScalarOp extreme_of(const Site& call) { return call.op().ends_with("max") ? Max : Min; }

Returns extreme(const Site& call) {
  const Reduction r(call);
  r.expect_elements();
  const auto result = [&](ScalarOp op) {
    return r.result(r.fold(op, r.x.computed()), r.x.dtype());
  };
  if (call.op() == "aminmax") return {result(Min), result(Max)};
  return result(extreme_of(call));
}

// Where `x` holds `best`, an extreme of it. A NaN is the extreme of any row that has one.
Value hits(Value x, Value best) {
  return is_float(x.dtype()) ? eq(x, best) | is_nan(x) : eq(x, best);
}

Returns extreme_with_position(const Site& call) {
  const Reduction r(call);
  r.expect_elements();
  const Value x = r.x.computed(), best = r.fold(extreme_of(call), x);
  Shape row(x.rank(), 1);
  for (int64_t axis : r.axes) row[axis] = x.extent(axis);
  // Narrow positions fill a vector register as well as the elements do.
  const DType narrow = r.count() < INT32_MAX && size_of(x.dtype()) <= 4 ? DType::I32 : DType::I64;
  const Value places = reshape(cast(call.builder().iota(r.count()), narrow), row);
  const Ref first = r.result(r.fold(Min, where(hits(x, best), places, r.count())), DType::I64);
  if (!call.op().starts_with("arg")) return {r.result(best, r.x.dtype()), first};
  decline_unless(x.dtype() != DType::Bool, "it is not defined for bool");
  return first;
}

Returns any_or_all(const Site& call) {
  Reduction r(call);
  if (call.has("dim") && call.integers("dim").empty()) r.axes.clear();
  return r.result(r.fold(call.op() == "any" ? Max : Min, r.x.to(DType::Bool)),
                  r.x.dtype() == DType::U8 ? DType::U8 : DType::Bool);
}

Returns count_nonzero(const Site& call) {
  const Reduction r(call);
  return r.result(r.fold(Add, cast(r.x.to(DType::Bool), DType::I64)), DType::I64);
}

Returns norm(const Site& call) {
  const Reduction r(call);
  const DType dtype = expect_float(call.dtype(r.x.dtype()));
  decline_unless(promote(expect_float(r.x.dtype()), dtype) == dtype, "the dtype is too narrow");
  const double order = call.real("ord", call.real("p", 2));
  if (call.op() == "linalg_norm") {
    const bool vector = call.has("dim") ? call.integers("dim").size() == 1 : r.x.rank() == 1;
    const bool frobenius = !call.has("ord") && (!call.has("dim") || r.axes.size() == 2);
    decline_unless(vector || frobenius, "matrix norms other than Frobenius's are not supported");
  }
  if (order < 0 || order == kInfinity) r.expect_elements();
  const Value x = r.x.computed(dtype);
  if (order == 0) return r.result(r.fold(Add, cast(ne(x, 0), x.dtype())), dtype);
  if (r.count() == 1) return r.result(abs(x), dtype);
  if (std::isinf(order)) return r.result(r.fold(order > 0 ? Max : Min, abs(x)), dtype);
  const Value sum = r.fold(Add, constant_power(order == 2 ? x : abs(x), order));
  return r.result(constant_power(sum, 1 / order), dtype);
}

Returns logsumexp(const Site& call) {
  const Reduction r(call);
  decline_unless(!call.integers("dim").empty(), "no axis is named");
  const DType dtype = call.to_float(r.x.dtype());
  const Value x = r.x.computed(dtype), peak = r.fold(Max, x);
  const Value shift = where(eq(abs(peak), kInfinity), 0, peak);
  return r.result(log(r.fold(Add, exp(x - shift))) + shift, dtype);
}

Value scan(ScalarOp combine, Value x, int64_t axis) {
  return x.rank() == 0 ? x : x.builder->add(op::Scan{combine, axis}, {x});
}

Returns running_total(const Site& call) {
  const Ref x = call.self();
  const DType dtype = sum_type(call);
  decline_unless(dtype != DType::Bool, "it is not defined for bool");
  decline_unless(!call.in_place() || call.dtype(x.dtype()) == x.dtype(), "the dtype would change");
  return call.fresh(scan(call.op() == "cumsum" ? Add : Mul, x.computed(dtype),
                         wrap_axis(call.integer("dim"), x.rank())),
                    dtype);
}

Returns running_extreme(const Site& call) {
  const Ref self = call.self();
  const int64_t axis = wrap_axis(call.integer("dim"), self.rank());
  const Value x = at_least_1d(self.computed()), best = scan(extreme_of(call), x, axis);
  const Value last = call.builder().add(op::Scan{extreme_of(call), axis, true}, {x});
  return {call.fresh(reshape(best, self.shape()), self.dtype()),
          call.fresh(reshape(last, self.shape()), DType::I64)};
}

Returns sort(const Site& call) {
  const Ref self = call.self();
  const bool top = call.op() == "topk";
  const int64_t axis = wrap_axis(call.integer("dim"), self.rank());
  const Value x = at_least_1d(self.value());
  const int64_t count = call.integer("k", x.extent(axis));
  decline_unless(!top || (x.dtype() != DType::Bool && (self.rank() > 0 || count == 1)),
                 "it is not defined for ", self.value().node().type);
  const Value order =
      call.builder().add(op::ArgSort{axis, count, call.flag(top ? "largest" : "descending")},
                         {cast(x, compute_type(x.dtype()))});
  const Shape shape = self.rank() == 0 ? Shape{} : order.shape();
  const Strides strides = top ? contiguous_strides(shape) : preserved_strides(self.geometry());
  const Ref places = call.fresh(reshape(order, shape), DType::I64, strides);
  if (call.op() == "argsort") return places;
  return {call.fresh(reshape(take_along(x, axis, order), shape), x.dtype(), strides), places};
}

}  // namespace

void add_reduction_rules(Rules& rules) {
  rules.add("sum nansum prod", "default dim_IntList dim_int", total);
  rules.add("mean", "default dim", mean_rule);
  rules.add("var std var_mean std_mean", "default dim correction", variance);
  rules.add("max min amax amin aminmax", "default", extreme);
  rules.add("max min", "dim", extreme_with_position);
  rules.add("argmax argmin", "default", extreme_with_position);
  rules.add("any all", "default dim dims", any_or_all);
  rules.add("count_nonzero", "default dim_IntList", count_nonzero);
  rules.add("norm", "Scalar ScalarOpt_dim ScalarOpt_dtype ScalarOpt_dim_dtype", norm);
  rules.add("linalg_vector_norm linalg_norm", "default", norm);
  rules.add("logsumexp special_logsumexp", "default", logsumexp);
  rules.add_with_in_place("cumsum cumprod", "default", running_total);
  rules.add("cummax cummin", "default", running_extreme);
  rules.add("sort argsort", "default stable", sort);
  rules.add("topk", "default", sort);
}

}  // namespace glow::aten
