// Casts, copies and changes of memory format. Strides are only metadata, so a copy adds no node.
#include "torch_glow/aten/rules.h"
#include "torch_glow/aten/views.h"

namespace glow::aten {
namespace {

using enum MemoryFormat;

Ref copied(const Site& call, DType dtype) {
  call.expect_local();
  const Ref x = call.self();
  return call.fresh(x.to(dtype), dtype,
                    strides_for_copy(x.geometry(), call.memory_format(Preserve)));
}

Returns to(const Site& call) {
  const Ref x = call.self();
  const DType dtype = call.has("other") ? call.tensor("other").dtype() : call.dtype(x.dtype());
  const MemoryFormat format = call.memory_format(Preserve);
  const bool unchanged = dtype == x.dtype() && !call.flag("copy") &&
                         (format == Preserve || format == suggested_format(x.geometry()));
  call.expect_local();
  return unchanged ? x : copied(call, dtype);
}

Returns contiguous(const Site& call) {
  const Ref x = call.self();
  const MemoryFormat format = call.memory_format(Contiguous);
  return is_contiguous(x.geometry(), format) ? x : call.fresh(x.value(), x.dtype(), format);
}

Returns copy(const Site& call) {
  return strided_like(call, call.tensor("src").to(call.self().dtype()), call.self());
}

Returns fill(const Site& call) {
  const Ref x = call.self();
  return call.fresh_like(
      call.op() == "zero" ? call.builder().fill(0.0, x.dtype()) : call.filler("value", x.dtype()),
      x);
}

}  // namespace

void add_copy_rules(Rules& rules) {
  rules.add("to", "device dtype other dtype_layout prim_Device prim_dtype prim_other", to);
  rules.add("type_as", "default", to);
  rules.add("clone _to_copy prims::convert_element_type", "default",
            [](const Site& call) { return copied(call, call.dtype(call.self().dtype())); });
  rules.add("lift_fresh_copy", "default",
            [](const Site& call) { return call.fresh(call.self().value(), call.self().dtype()); });
  rules.add("contiguous", "default", contiguous);
  rules.add("resolve_conj resolve_neg lift_fresh", "default",
            [](const Site& call) { return call.self(); });
  rules.add_elementwise("copy", "default", copy);
  rules.add_with_in_place("fill", "Scalar Tensor", fill);
  rules.add_with_in_place("zero", "default", fill);
}

}  // namespace glow::aten
