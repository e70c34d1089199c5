// Look-ups of a table's rows.
#include "torch_glow/aten/bags.h"
#include "torch_glow/aten/indices.h"
#include "torch_glow/aten/pointwise.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

using enum ScalarOp;

// Even bags of fewer elements than this are an ordinary reduction, and fuse with what follows.
constexpr int64_t kLargeBag = 1024;

Ref table_of(const Site& call) {
  const Ref table = call.tensor("weight");
  decline_unless(table.rank() == 2, "the table is no matrix");
  return table;
}

Value rows_of(const Site& call) {
  const Ref table = table_of(call);
  return take(table.value(), 0, checked_index(call.tensor("indices"), table.extent(0)));
}

// Eager starts from a bag's first counted row and takes what is greater, so only a NaN there stays.
Value greatest(const Site& call, const Bags& bags, Value rows, Value counted) {
  const Value places = where(counted, positions(counted, 0), rows.extent(0) - 1);
  const Value starts = select(bags.fold(Min, places), 1, 0);
  // From the table, since a second reader would have all the rows stored.
  const Value indices = take(call.tensor("indices").to(DType::I64), 0, starts);
  const Value first = cast(take(table_of(call).value(), 0, indices), rows.dtype());
  const Value numbers = where(eq(rows, rows), rows, neutral(Max, rows.dtype()));
  return where(eq(first, first), bags.fold(Max, numbers), first);
}

Returns embedding_bag(const Site& call) {
  enum Mode : uint8_t { Sum, Mean, Greatest };
  const Ref table = table_of(call), indices = call.tensor("indices"),
            offsets = call.tensor("offsets");
  const DType dtype = expect_float(table.dtype());
  const int64_t mode = call.integer("mode");
  decline_unless(mode >= Sum && mode <= Greatest, "there is no mode ", mode);
  decline_unless(indices.rank() == 1 && offsets.rank() == 1 && is_integer(offsets.dtype()),
                 "expected vectors of indices and offsets");
  const Bags bags(offsets.to(DType::I64), call.flag("include_last_offset"), indices.extent(0));
  const std::optional<Ref> weights = call.optional_tensor("per_sample_weights");
  decline_unless(
      !weights || (mode == Sum && weights->dtype() == dtype && weights->shape() == indices.shape()),
      "expected a sum, and one weight for each index");
  // For the internal forms, a negative index means that there is no padding.
  const bool has_padding =
      call.has("padding_idx") && (call.op() == "embedding_bag" || call.integer("padding_idx") >= 0);
  const auto returned = [&](Value result) -> Returns {
    return {call.fresh(result, dtype), call.withheld(), call.withheld(), call.withheld()};
  };
  const bool fuses =
      bags.are_even() && indices.extent(0) * table.extent(1) < kLargeBag * offsets.extent(0);
  // A table that is computed is better computed for the chosen rows alone.
  if (mode != Greatest && !has_padding && !fuses && !table.empty() &&
      table.value().node().is<op::Input>()) {
    std::vector operands{table.value(), checked_index(indices, table.extent(0)), bags.starts()};
    if (weights) operands.push_back(weights->computed());
    const Value sums = call.builder().add(op::BagSum{.dtype = compute_type(dtype)}, operands);
    return returned(
        mode == Sum ? sums : sums / unsqueeze(maximum(cast(bags.sizes(), sums.dtype()), 1), 1));
  }

  Value rows = cast(rows_of(call), compute_type(dtype));
  if (weights) rows = rows * unsqueeze(weights->computed(), 1);
  const ScalarOp combine = mode == Greatest ? Max : Add;
  Value counted = call.builder().fill(true, DType::Bool, {indices.extent(0), 1});
  if (has_padding) {
    const int64_t padding = call.integer("padding_idx"), height = table.extent(0);
    decline_unless(padding >= -height && padding < height, "the padding index is out of range");
    counted = unsqueeze(ne(indices.to(DType::I64), padding < 0 ? padding + height : padding), 1);
    rows = where(counted, rows, neutral(combine, rows.dtype()));
  }
  const Value result =
      mode == Greatest ? greatest(call, bags, rows, counted) : bags.fold(Add, rows);
  if (mode == Sum) return returned(result);
  const Value sizes = bags.fold(Add, cast(counted, rows.dtype()));
  return returned(mode == Mean ? result / maximum(sizes, 1) : where(eq(sizes, 0), 0, result));
}

Returns table_gradient(const Site& call) {
  const Ref gradient = call.self(), indices = call.tensor("indices");
  const DType dtype = expect_float(gradient.dtype());
  const int64_t count = numel(indices.shape()), height = call.integer("num_weights");
  const int64_t width = gradient.extent(-1), padding = call.integer("padding_idx");
  decline_unless(height > 0, "the table is empty");
  const Value places = reshape(checked_index(indices, height), {count, 1});
  Value rows = reshape(gradient.computed(), {count, width});
  const auto summed = [&](Value terms) {
    const Value zeros = call.builder().fill(0.0, terms.dtype(), {height, terms.extent(1)});
    return scatter_along(zeros, 0, places, terms, Add);
  };
  if (call.flag("scale_grad_by_freq"))
    rows = rows / take_along(summed(call.builder().fill(1.0, rows.dtype(), {count, 1})), 0, places);
  if (padding >= 0) rows = where(eq(places, padding), 0, rows);
  return call.fresh(summed(rows), dtype);
}

}  // namespace

void add_embedding_rules(Rules& rules) {
  rules.add("embedding", "default",
            [](const Site& call) { return call.fresh(rows_of(call), call.self().dtype()); });
  rules.add("embedding_bag", "default padding_idx", embedding_bag);
  rules.add("_embedding_bag _embedding_bag_forward_only", "default", embedding_bag);
  rules.add("embedding_dense_backward", "default", table_gradient);
}

}  // namespace glow::aten
