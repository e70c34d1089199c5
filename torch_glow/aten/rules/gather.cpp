// Reads at indices that are data.
#include "torch_glow/aten/indices.h"
#include "torch_glow/aten/rules.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

Returns index_select(const Site& call) {
  const Ref self = call.self(), index = call.tensor("index");
  const int64_t axis = wrap_axis(call.integer("dim"), self.rank());
  decline_unless(index.rank() <= 1, "the index is no vector");
  const Value x = at_least_1d(self.value());
  decline_unless(x.extent(axis) > 0, "the axis is empty");
  const Value result = take(x, axis, at_least_1d(checked_index(index, x.extent(axis))));
  return call.fresh(self.rank() == 0 ? reshape(result, {}) : result, x.dtype());
}

Returns gather(const Site& call) {
  const Ref self = call.self(), index = call.tensor("index");
  const int64_t axis = wrap_axis(call.integer("dim"), self.rank());
  if (index.empty())
    return call.fresh(call.builder().fill(0.0, self.dtype(), index.shape()), self.dtype());
  const Value x = at_least_1d(self.value());
  const Value places = at_least_1d(checked_index(index, x.extent(axis)));
  decline_unless(places.rank() == x.rank(), "the index has another rank");
  return call.fresh(reshape(take_along(x, axis, places), index.shape()), x.dtype());
}

Returns take_flat(const Site& call) {
  const Ref x = call.self(), index = call.tensor("index");
  decline_unless(index.dtype() == DType::I64, "the index is not of i64");
  const int64_t count = numel(x.shape());
  return call.fresh(take(reshape(x.value(), {count}), 0, wrapped_index(index, count)), x.dtype());
}

Returns index(const Site& call) {
  const Ref x = call.self();
  const AdvancedIndex index = advanced_index(x, call.optional_tensors("indices"));
  std::vector<Value> operands = index.operands;
  operands.insert(operands.begin(), x.value());
  return call.fresh(call.builder().add(op::Gather{index.axes}, operands), x.dtype(), index.strides);
}

Returns one_hot(const Site& call) {
  const Ref x = call.self();
  const int64_t classes = call.integer("num_classes");
  decline_unless(classes > 0, "the shape depends on a tensor's data");
  decline_unless(x.dtype() == DType::I64, "the classes are not of i64");
  const Value wanted = unsqueeze(checked_index(x, classes), x.rank());
  return call.fresh(eq(wanted, call.builder().iota(classes)), DType::I64);
}

}  // namespace

void add_gather_rules(Rules& rules) {
  rules.add("index_select", "default", index_select);
  rules.add("gather", "default", gather);
  rules.add("take", "default", take_flat);
  rules.add("index _unsafe_index", "Tensor Tensor_hacked_twin", index);
  rules.add("one_hot", "default", one_hot);
}

}  // namespace glow::aten
