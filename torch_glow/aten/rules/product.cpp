// Matrix products.
#include "torch_glow/aten/layers.h"
#include "torch_glow/aten/pointwise.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

// The product of two arguments, whose ranks follow from the operator's name.
Value ranked_product(const Site& call, size_t first) {
  const Ref a = call.tensor_at(first), b = call.tensor_at(first + 1);
  const std::string_view op = call.op();
  const int64_t rank = op.ends_with("bmm") ? 3 : op.ends_with("dot") ? 1 : 2;
  decline_unless(a.rank() == rank && b.rank() == rank - op.ends_with("mv") &&
                     (rank < 3 || a.extent(0) == b.extent(0)),
                 Listed{a.shape()}, " and ", Listed{b.shape()}, " cannot be multiplied");
  return product(a.value(), b.value());
}

// beta * self + alpha * term. A beta of 0 ignores `self`, NaNs included.
Returns accumulate(const Site& call, Value term) {
  const Ref self = call.self();
  const DType dtype = expect_same_dtype({self, call.tensor_at(1)});
  const auto scaled = [&](Value x, std::string_view name) {
    const Scalar factor = checked(call.scalar(name), compute_type(dtype));
    return as_double(factor) == 1 ? x : x * factor;
  };
  const Value addend = broadcast(scaled(self.computed(), "beta"), term.shape());
  decline_unless(call.real("alpha") != 0, "alpha is 0");
  term = scaled(term, "alpha");
  return call.fresh(call.real("beta") == 0 ? term : term + addend, dtype);
}

Returns outer(const Site& call) {
  const Ref a = call.self(), b = call.tensor("vec2");
  decline_unless(a.rank() == 1 && b.rank() == 1, "expected vectors");
  const DType dtype = call.result_type({a, b});
  return call.fresh(unsqueeze(numeric(a.computed(dtype)), 1) * numeric(b.computed(dtype)), dtype);
}

}  // namespace

void add_product_rules(Rules& rules) {
  rules.add("linear", "default", [](const Site& call) {
    const Ref x = call.self();
    return call.fresh(linear(x.value(), call.tensor("weight"), call.optional_tensor("bias")),
                      x.dtype());
  });
  rules.add("matmul linalg_matmul", "default", [](const Site& call) {
    return call.fresh(product(call.self().value(), call.tensor("other").value()),
                      call.self().dtype());
  });
  rules.add("mm bmm mv dot vdot", "default", [](const Site& call) {
    return call.fresh(ranked_product(call, 0), call.self().dtype());
  });
  rules.add_with_in_place("addmm baddbmm addmv", "default", [](const Site& call) {
    return accumulate(call, ranked_product(call, 1));
  });
  rules.add_with_in_place("addbmm", "default", [](const Site& call) {
    return accumulate(call, select(reduce(ScalarOp::Add, ranked_product(call, 1), {0}), 0, 0));
  });
  rules.add("outer ger", "default", outer);
}

}  // namespace glow::aten
