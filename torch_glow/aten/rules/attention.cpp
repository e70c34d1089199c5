// Scaled dot-product attention, and the fast paths of the transformer layers.
#include <algorithm>
#include <cmath>

#include "torch_glow/aten/layers.h"
#include "torch_glow/aten/movement.h"
#include "torch_glow/aten/pointwise.h"
#include "torch_glow/ir/composites.h"

namespace glow::aten {
namespace {

Value with_rank(Value x, int64_t rank) {
  decline_unless(x.rank() <= rank, x.node().type, " has more than ", rank, " axes");
  return regroup(x, 0, 0, Shape(rank - x.rank(), 1));
}

// The mask, to be added to scores of `shape`. Axes that it only repeats along get the extent 1.
Value additive_mask(Ref mask, DType dtype, const Shape& shape) {
  decline_unless(mask.dtype() == DType::Bool || mask.dtype() == dtype ||
                     (mask.dtype() == DType::F32 && is_half(dtype)),
                 "a mask of ", mask.dtype(), " does not suit ", dtype);
  decline_unless(mask.rank() >= 2 && broadcast_shapes(mask.shape(), shape) == shape,
                 "the mask does not broadcast to ", Listed{shape});
  Value x = mask.value();
  for (int64_t axis = 0; axis + 1 < mask.rank(); ++axis) {
    if (mask.strides()[axis] == 0 && mask.extent(axis) > 1) x = slice(x, axis, 0, 1);
  }
  const DType wide = compute_type(dtype);
  x = x.dtype() == DType::Bool ? where(x, x.builder->fill(0.0, wide), -kInfinity) : cast(x, wide);
  Shape rows = x.shape();
  rows.back() = shape.back();
  return with_rank(broadcast(x, rows), std::ssize(shape));
}

// Whether eager takes its fused kernel, whose result is laid out as the query is.
bool follows_query(const Site& call, Ref query, Ref key, Ref value) {
  const int64_t rank = query.rank();
  const auto suits = [&](Ref x) {
    return x.rank() == rank && x.strides().back() == 1 && x.extent(-1) == query.extent(-1) &&
           (rank == 3 || x.extent(0) == query.extent(0)) &&
           (call.flag("enable_gqa") || x.extent(-3) == query.extent(-3));
  };
  const int64_t mask_rank = call.has("attn_mask") ? call.tensor("attn_mask").rank() : 2;
  return (rank == 3 || rank == 4) && suits(query) && suits(key) && suits(value) &&
         (mask_rank == 2 || mask_rank == rank);
}

Returns scaled_dot_product_attention(const Site& call) {
  const Ref query = call.tensor("query"), key = call.tensor("key"), value = call.tensor("value");
  const DType dtype = expect_float(expect_same_dtype({query, key, value}));
  decline_unless(call.real("dropout_p") == 0, "it draws random numbers");
  decline_unless(!call.flag("is_causal") || !call.has("attn_mask"), "it is both causal and masked");
  decline_unless(std::min({query.rank(), key.rank(), value.rank()}) >= 2, "expected matrices");
  decline_unless(!query.empty() && !key.empty() && !value.empty(), "an operand is empty");
  const int64_t rank = std::max({query.rank(), key.rank(), value.rank()});
  std::vector<Value> operands;
  for (Ref x : {query, key, value}) operands.push_back(with_rank(x.value(), rank));

  const int64_t head_axis = rank - 3;
  const bool grouped = call.flag("enable_gqa") && key.extent(-3) != query.extent(-3);
  decline_unless(
      !grouped || (key.extent(-3) == value.extent(-3) && query.extent(-3) % key.extent(-3) == 0),
      "the keys' and values' heads do not divide the query's");
  Shape batch;
  for (Value x : operands) {
    Shape own = without_axes(x.shape(), {rank - 2, rank - 1});
    if (grouped) own.back() = query.extent(-3);
    batch = broadcast_shapes(batch, own);
  }
  const auto matrices = [&](int64_t columns) {
    Shape shape = batch;
    shape.insert(shape.end(), {query.extent(-2), columns});
    return shape;
  };
  operands[0] = broadcast(operands[0], matrices(query.extent(-1)));
  if (call.has("attn_mask")) {
    operands.push_back(additive_mask(call.tensor("attn_mask"), dtype, matrices(key.extent(-2))));
  }
  if (grouped) {
    for (Value& x : operands) {
      const int64_t groups = std::min(x.extent(head_axis), key.extent(-3));
      x = regroup(x, head_axis, 1, {groups, x.extent(head_axis) / groups});
    }
  }
  const double scale = call.real("scale", 1 / std::sqrt(static_cast<double>(query.extent(-1))));
  const Value result =
      reshape(call.builder().add(op::Attention{scale, call.flag("is_causal")}, operands),
              matrices(value.extent(-1)));
  return follows_query(call, query, key, value) ? call.fresh_like(result, query)
                                                : call.fresh(result, dtype);
}

}  // namespace

void add_attention_rules(Rules& rules) {
  rules.add("scaled_dot_product_attention", "default", scaled_dot_product_attention);
}

}  // namespace glow::aten
