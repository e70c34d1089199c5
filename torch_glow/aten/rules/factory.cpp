// Tensors made from numbers.
#include <algorithm>
#include <array>
#include <cmath>

#include "torch_glow/aten/rules.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

// Every factory's result. What `empty` leaves undefined is 0.
Value content(const Site& call, DType dtype, const Shape& shape) {
  call.expect_local();
  const bool ones = call.op().find("ones") != std::string_view::npos;
  return call.builder().fill(checked(call.scalar("fill_value", ones), dtype), dtype, shape);
}

// The dtype asked for, or else the one that numbers like these get.
DType dtype_for(const Site& call, std::initializer_list<Scalar> numbers) {
  DType widest = DType::Bool;
  for (Scalar number : numbers) widest = promote(widest, dtype_of(number));
  return call.dtype(is_float(widest) ? call.environment().default_dtype : widest);
}

Returns filled(const Site& call) {
  const DType dtype = call.has("self") ? call.dtype(call.self().dtype())
                                       : dtype_for(call, {call.scalar("fill_value", 0.0)});
  return call.fresh(content(call, dtype, call.integers("size")), dtype,
                    call.memory_format(MemoryFormat::Contiguous));
}

Returns filled_like(const Site& call) {
  const Ref x = call.self();
  const DType dtype = call.dtype(x.dtype());
  return call.fresh(content(call, dtype, x.shape()), dtype,
                    strides_for_copy(x.geometry(), call.memory_format(MemoryFormat::Preserve)));
}

Returns from_number(const Site& call, Scalar value, DType dtype) {
  call.expect_local();
  decline_unless(!call.flag("requires_grad"), "the result needs gradients");
  return call.fresh(call.builder().fill(checked(value, dtype), dtype), dtype);
}

Returns arange(const Site& call) {
  call.expect_local();
  const Scalar start = call.scalar("start", int64_t{0}), end = call.scalar("end");
  const Scalar step = call.scalar("step", int64_t{1});
  const DType dtype = dtype_for(call, {start, end, step});
  const bool whole = std::ranges::none_of(std::array{start, end, step}, [](Scalar number) {
    return is_float(dtype_of(number)) && as_double(number) != std::trunc(as_double(number));
  });
  decline_unless(dtype != DType::Bool && (whole || is_float(dtype)), "the range does not suit ",
                 dtype);
  constexpr double kExact = 0x1p52;
  const double steps = (as_double(end) - as_double(start)) / as_double(step);
  decline_unless(steps >= 0 && steps < kExact && std::isfinite(as_double(step)) &&
                     std::abs(as_double(start)) + std::abs(as_double(end)) < kExact,
                 "the step does not lead from the start to the end");
  Value values = call.builder().iota(static_cast<int64_t>(std::ceil(steps)));
  if (!whole) values = cast(values, DType::F64);
  if (as_double(step) != 1) values = values * step;
  if (as_double(start) != 0) values = values + start;
  return call.fresh(values, dtype);
}

Returns iota(const Site& call) {
  call.expect_local();
  const DType dtype = call.dtype(DType::I64);
  decline_unless(is_integer(dtype) && call.integer("step") != 0 && !call.flag("requires_grad"),
                 "expected integers, and a step other than 0");
  const Value steps = call.builder().iota(call.integer("length"));
  return call.fresh(steps * call.integer("step") + call.integer("start"), dtype);
}

Returns empty_strided(const Site& call) {
  const DType dtype =
      call.dtype(call.has("self") ? call.self().dtype() : call.environment().default_dtype);
  const Geometry wanted{call.integers("size"), call.integers("stride")};
  decline_unless(wanted.shape.size() == wanted.strides.size() && is_dense(wanted) &&
                     std::ranges::all_of(wanted.strides, [](int64_t step) { return step >= 0; }),
                 "the strides leave gaps, or overlap");
  return call.fresh(content(call, dtype, wanted.shape), dtype, wanted.strides);
}

Returns linspace(const Site& call) {
  call.expect_local();
  const DType dtype = expect_float(call.dtype(call.environment().default_dtype));
  const int64_t count = call.integer("steps");
  const double start = call.real("start"), end = call.real("end");
  const Value index = cast(call.builder().iota(count), DType::F64);
  const double step = count > 1 ? (end - start) / static_cast<double>(count - 1) : 0;
  // Each half is measured from its own end, so that both ends are exact.
  const Value upper = ge(index, std::max<int64_t>(count / 2, 1));
  return call.fresh(where(upper, (index - (count - 1)) * step + end, index * step + start), dtype);
}

Returns eye(const Site& call) {
  call.expect_local();
  const int64_t rows = call.integer("n");
  const Value diagonal =
      eq(along(call.builder().iota(rows), 0, 2), call.builder().iota(call.integer("m", rows)));
  return call.fresh(diagonal, call.dtype(call.environment().default_dtype));
}

}  // namespace

void add_factory_rules(Rules& rules) {
  rules.add("zeros ones full new_zeros new_ones new_full new_empty", "default", filled);
  rules.add("empty", "memory_format", filled);
  rules.add("zeros_like ones_like full_like empty_like", "default", filled_like);
  rules.add("scalar_tensor", "default", [](const Site& call) {
    return from_number(call, call.scalar("s"), dtype_for(call, {0.0}));
  });
  rules.add("tensor", "bool int float", [](const Site& call) {
    return from_number(call, call.scalar("t"), dtype_for(call, {call.scalar("t")}));
  });
  rules.add("arange", "default start start_step", arange);
  rules.add("prims::iota", "default", iota);
  rules.add("empty_strided new_empty_strided", "default", empty_strided);
  rules.add("linspace", "default", linspace);
  rules.add("eye", "default m", eye);
}

}  // namespace glow::aten
