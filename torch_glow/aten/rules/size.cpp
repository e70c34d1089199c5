// Questions about a tensor that are answered while lowering, and tensors made of the answers.
#include "torch_glow/aten/rules.h"

namespace glow::aten {
namespace {

// The whole list, or its element for the axis that the call names.
Returns list_or_element(const Site& call, const Shape& values) {
  if (call.has("dim")) {
    decline_unless(!values.empty(), "a 0-dim tensor has no axis");
    return Scalar(values[wrap_axis(call.integer("dim"), std::ssize(values))]);
  }
  std::vector<Argument> items;
  for (int64_t value : values) items.emplace_back().held = value;
  return Returns(Argument{std::move(items)});
}

Returns element(const Site& call) {
  const Ref x = call.self();
  const std::string_view op = call.op();
  const std::optional<Scalar> known = known_element(x.value());
  // A scale or a zero point may stay a tensor, since the rules that take it read it as one.
  decline_unless(known || (call.flag("is_parameter") && numel(x.shape()) == 1),
                 "the number depends on a tensor's data");
  decline_unless(!op.ends_with("Implicit") || x.rank() == 0, "the tensor is not 0-dim");
  decline_unless(op != "IntImplicit" || is_integer(x.dtype()), "the tensor holds no integer");
  if (!known)
    return call.fresh(reshape(x.value(), {}), op.starts_with("Int") ? DType::I64 : DType::F64);
  if (op == "item" || op == "ScalarImplicit") return *known;
  const DType dtype = op.starts_with("Int")     ? DType::I64
                      : op.starts_with("Float") ? DType::F64
                                                : DType::Bool;
  return scalar_of(Literal::of(checked(*known, dtype), dtype), dtype);
}

Returns shape_as_tensor(const Site& call) {
  std::vector<Value> extents{call.builder().iota(0)};
  for (int64_t extent : call.self().shape()) {
    extents.push_back(call.builder().fill(extent, DType::I64, {1}));
  }
  if (extents.size() > 1) extents.erase(extents.begin());
  return call.fresh(concat(extents, 0), DType::I64);
}

Returns nothing() { return std::initializer_list<Ref>{}; }

Returns assert_metadata(const Site& call) {
  const Ref x = call.self();
  call.expect_local();
  decline_unless(call.dtype(x.dtype()) == x.dtype() &&
                     (!call.has("size") || call.integers("size") == x.shape()) &&
                     (!call.has("stride") || call.integers("stride") == x.strides()),
                 "the assertion does not hold");
  return nothing();
}

Returns assert_true(const Site& call) {
  decline_unless(numel(call.self().shape()) == 1, "expected one element");
  require(call.self().to(DType::Bool), "the assertion does not hold");
  return nothing();
}

}  // namespace

void add_size_rules(Rules& rules) {
  const auto add = [&](std::string_view ops, std::string_view overloads, Scalar (*answer)(Ref)) {
    rules.add(ops, overloads, [answer](const Site& call) { return answer(call.self()); });
  };
  rules.add("size sym_size prim::shape", "default int",
            [](const Site& call) { return list_or_element(call, call.self().shape()); });
  rules.add("sym_stride", "default int",
            [](const Site& call) { return list_or_element(call, call.self().strides()); });
  add("dim", "default", [](Ref x) -> Scalar { return x.rank(); });
  add("numel sym_numel", "default", [](Ref x) -> Scalar { return numel(x.shape()); });
  add("len", "Tensor", [](Ref x) -> Scalar { return x.extent(0); });
  add("prim::dtype", "default", [](Ref x) -> Scalar { return code_of(x.dtype()); });
  add("is_floating_point", "default", [](Ref x) -> Scalar { return is_float(x.dtype()); });
  add("prim::is_quantized", "default",
      [](Ref x) -> Scalar { return x.quantization().has_value(); });
  rules.add("prim::device", "default",
            [](const Site& call) { return Returns(Argument{call.environment().device}); });
  rules.add("Int Float Bool", "Tensor", element);
  rules.add("item IntImplicit FloatImplicit ScalarImplicit", "default", element);
  rules.add("prim::NumToTensor", "Scalar bool",
            [](const Site& call) { return call.fresh(call.self().value(), call.self().dtype()); });
  rules.add("_shape_as_tensor", "default", shape_as_tensor);
  rules.add("_assert_tensor_metadata", "default", assert_metadata);
  rules.add("_assert_async _assert_scalar", "default msg", assert_true);
}

}  // namespace glow::aten
