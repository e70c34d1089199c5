// Scaled dot-product attention, and the fast paths of the transformer layers.
#include <algorithm>
#include <cmath>

#include "torch_glow/aten/layers.h"
#include "torch_glow/aten/movement.h"
#include "torch_glow/aten/pointwise.h"
#include "torch_glow/aten/views.h"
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

// The mask of the fast paths as Bool, true where a key is hidden, with the scores' 4 axes.
std::optional<Value> hidden_keys(const Site& call, const Shape& scores) {
  if (!call.has("mask")) return std::nullopt;
  const Value mask = call.tensor("mask").to(DType::Bool);
  const int64_t kind = call.integer("mask_type");
  if (mask.shape() == scores && kind == 2) return mask;
  decline_unless(
      (kind == 0 || kind == 1) && mask.shape() == Shape{scores[kind == 0 ? 2 : 0], scores[3]},
      "the mask does not suit its type");
  return regroup(mask, kind, 0, {1, 1});
}

struct Attended {
  Value output;
  Value weights;  // [batch, heads, rows, keys]
};

// Multi-head attention on a query, a key and a value of [batch, length, width].
Attended multi_head(const Site& call, const std::vector<Value>& inputs, int64_t heads) {
  const Ref weight = call.tensor("qkv_weight"), bias = call.tensor("qkv_bias");
  const int64_t width = call.integer("embed_dim");
  const TensorType type = inputs[0].node().type;
  decline_unless(type.rank() == 3 && numel(type.shape) > 0 && heads > 0 && width % heads == 0 &&
                     weight.shape() == Shape{3 * width, width} && bias.shape() == Shape{3 * width},
                 "the shapes do not suit ", heads, " heads of ", width, " features in all");
  const DType dtype = expect_float(type.dtype);
  const bool shared = inputs[0] == inputs[1] && inputs[0] == inputs[2];
  const Value merged = linear(inputs[0], weight, bias);
  std::vector<Value> operands;
  for (int64_t i = 0; i < 3; ++i) {
    decline_unless(inputs[i].node().type == type, "the query, key and value differ in type");
    const Value part = shared ? slice(merged, 2, i * width, width)
                              : linear(inputs[i], sliced(weight, 0, i * width, width),
                                       sliced(bias, 0, i * width, width));
    operands.push_back(transpose(regroup(cast(part, dtype), 2, 1, {heads, width / heads}), 1, 2));
  }
  const int64_t head_width = width / heads, length = type.shape[1];
  const double scale = 1 / std::sqrt(static_cast<double>(head_width));
  Value scores = matmul(operands[0], transpose(operands[1], 2, 3)) * scale;
  const std::optional<Value> hidden = hidden_keys(call, {type.shape[0], heads, length, length});
  if (hidden) {
    operands.push_back(where(*hidden, -kInfinity, call.builder().fill(0.0, scores.dtype())));
    scores = scores + operands.back();
  }
  Value mixed = call.builder().add(op::Attention{scale, false}, operands);
  // Unlike scaled_dot_product_attention, these give NaN for a row that sees no key.
  if (hidden) mixed = where(reduce(ScalarOp::Min, *hidden, {3}), kNaN, mixed);
  const Value joined = reshape(transpose(cast(mixed, dtype), 1, 2), type.shape);
  return {linear(joined, call.tensor("proj_weight"), call.tensor("proj_bias")), softmax(scores, 3)};
}

Returns multi_head_attention(const Site& call) {
  const DType dtype = call.self().dtype();
  const auto [output, weights] = multi_head(
      call, {call.self().value(), call.tensor("key").value(), call.tensor("value").value()},
      call.integer("num_head"));
  const Ref result = call.fresh(output, dtype);
  if (!call.flag("need_weights")) return {result, call.withheld()};
  const bool average = call.flag("average_attn_weights");
  return {result, call.fresh(average ? select(mean(weights, {1}), 1, 0) : weights, dtype)};
}

Returns encoder_layer(const Site& call) {
  const DType dtype = expect_float(call.self().dtype());
  const bool norm_first = call.flag("norm_first");
  const auto argument = [&](const char* prefix, int number) {
    return call.tensor(text(prefix, number));
  };
  const auto with_residual = [&](Value x, int number, const auto& block) {
    const auto norm = [&](Value y) {
      const int64_t width = call.self().extent(2);
      return affine(normalize(y, {2}, call.real("eps")),
                    channel_vector(argument("norm_weight_", number), width),
                    channel_vector(argument("norm_bias_", number), width));
    };
    const Value sum = block(cast(norm_first ? norm(x) : x, dtype)) + x;
    return norm_first ? sum : norm(sum);
  };
  const Value attended = with_residual(call.self().computed(), 1, [&](Value x) {
    return multi_head(call, {x, x, x}, call.integer("num_heads")).output;
  });
  const Value result = with_residual(attended, 2, [&](Value x) {
    const Value wide = linear(x, argument("ffn_weight_", 1), argument("ffn_bias_", 1));
    const Value active = call.flag("use_gelu") ? gelu(wide) : maximum(wide, 0);
    return linear(cast(active, dtype), argument("ffn_weight_", 2), argument("ffn_bias_", 2));
  });
  return call.fresh(result, dtype);
}

}  // namespace

void add_attention_rules(Rules& rules) {
  rules.add("scaled_dot_product_attention", "default", scaled_dot_product_attention);
  rules.add("_native_multi_head_attention", "default", multi_head_attention);
  rules.add("_transformer_encoder_layer_fwd", "default", encoder_layer);
}

}  // namespace glow::aten
