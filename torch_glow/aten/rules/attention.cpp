// Scaled dot-product attention, and the fast paths of the transformer layers.
#include <algorithm>
#include <cmath>

#include "torch_glow/aten/layers.h"
#include "torch_glow/aten/pointwise.h"
#include "torch_glow/aten/views.h"
#include "torch_glow/ir/composites.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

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

// A call's operands as op::Attention takes them. Heads that share their keys have an axis of their
// own, along which the keys and the values have the extent 1.
struct Attending {
  Attending(const Site& call, std::string_view mask, bool may_group);

  Value result() const { return reshape(operands[0].builder->add(op, operands), shape); }
  Value scores() const { return attention_scores(op, operands); }

  Ref query, key, value;
  DType dtype;
  op::Attention op;
  std::vector<Value> operands;
  Shape shape;  // Of the result.
};

Attending::Attending(const Site& call, std::string_view mask, bool may_group)
    : query(call.tensor("query")),
      key(call.tensor("key")),
      value(call.tensor("value")),
      dtype(expect_float(expect_same_dtype({query, key, value}))) {
  decline_unless(call.real("dropout_p") == 0, "it draws random numbers");
  decline_unless(std::min({query.rank(), key.rank(), value.rank()}) >= 2, "expected matrices");
  decline_unless(!query.empty() && !key.empty() && !value.empty(), "an operand is empty");
  const int64_t rank = std::max({query.rank(), key.rank(), value.rank()});
  for (Ref x : {query, key, value}) operands.push_back(with_rank(x.value(), rank));

  const int64_t head_axis = rank - 3;
  const bool grouped = may_group && key.extent(-3) != query.extent(-3);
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
    Shape extents = batch;
    extents.insert(extents.end(), {query.extent(-2), columns});
    return extents;
  };
  operands[0] = broadcast(operands[0], matrices(query.extent(-1)));
  if (call.has(mask))
    operands.push_back(additive_mask(call.tensor(mask), dtype, matrices(key.extent(-2))));
  if (grouped) {
    for (Value& x : operands) {
      const int64_t groups = std::min(x.extent(head_axis), key.extent(-3));
      x = regroup(x, head_axis, 1, {groups, x.extent(head_axis) / groups});
    }
  }
  op = {call.real("scale", 1 / std::sqrt(static_cast<double>(query.extent(-1)))),
        call.flag("is_causal")};
  shape = matrices(value.extent(-1));
}

Value transposed(Value x) { return transpose(x, x.rank() - 2, x.rank() - 1); }

Returns scaled_dot_product_attention(const Site& call) {
  decline_unless(!call.flag("is_causal") || !call.has("attn_mask"), "it is both causal and masked");
  const Attending a(call, "attn_mask", call.flag("enable_gqa"));
  return follows_query(call, a.query, a.key, a.value) ? call.fresh_like(a.result(), a.query)
                                                      : call.fresh(a.result(), a.dtype);
}

// The operands of one of the kernels that scaled_dot_product_attention chooses among.
Attending for_kernel(const Site& call, std::string_view device, std::string_view mask) {
  decline_unless(call.environment().device.type == device, "it is only defined on ", device);
  for (const char* name : {"query", "key", "value"}) {
    const Ref x = call.tensor(name);
    decline_unless(
        x.rank() == 4 && x.extent(0) == call.tensor("query").extent(0) && x.strides().back() == 1,
        "expected [batch, heads, length, features], with no gaps between the features");
  }
  decline_unless(call.tensor("key").extent(1) == call.tensor("value").extent(1),
                 "the keys and the values differ in their heads");
  if (const std::optional<Ref> given = call.optional_tensor(mask)) {
    decline_unless(is_float(given->dtype()) && (given->rank() == 2 || given->rank() == 4),
                   "expected a float mask with 2 or 4 axes");
  }
  return {call, mask, true};
}

Attending for_cpu_kernel(const Site& call) {
  Attending a = for_kernel(call, "cpu", "attn_mask");
  decline_unless(a.shape == a.query.shape(), "the values and the query differ in width");
  return a;
}

// [batch, heads, length, ...] with the heads of each position side by side.
Ref heads_inside(const Site& call, Value x, DType dtype) {
  Axes order = all_axes(x.rank());
  std::swap(order[1], order[2]);
  return call.fresh(x, dtype, dense_strides(x.shape(), order));
}

// Training holds a layer's scores in memory, which PyTorch's kernels never do. Near this size they
// are as fast, under a causal mask.
bool has_few_scores(const Attending& a) {
  constexpr int64_t kMostScores = 1 << 24;
  return numel(without_axes(a.shape, {3})) * a.key.extent(2) <= kMostScores;
}

Returns cpu_attention(const Site& call) {
  const Attending a = for_cpu_kernel(call);
  const Ref result = call.fresh_like(a.result(), a.query);
  if (!has_few_scores(a)) return {result, call.withheld()};
  const Value scores = a.scores();
  const Axes keys{scores.rank() - 1};
  const Value top = reduce(ScalarOp::Max, scores, keys);
  const Value total = log(reduce(ScalarOp::Add, exp(scores - top), keys)) + top;
  const Value log_sum = reshape(where(eq(top, -kInfinity), 0, total), without_axes(a.shape, {3}));
  return {result, heads_inside(call, log_sum, log_sum.dtype())};
}

Returns cpu_attention_gradient(const Site& call) {
  const Attending a = for_cpu_kernel(call);
  decline_unless(has_few_scores(a), "its scores would take too much memory");
  const Ref gradient = call.self(), out = call.tensor("out"), log_sum = call.tensor("logsumexp");
  expect_same_dtype({a.query, gradient, out});
  decline_unless(gradient.shape() == a.shape && out.shape() == a.shape &&
                     log_sum.shape() == without_axes(a.shape, {3}) &&
                     log_sum.dtype() == compute_type(a.dtype),
                 "the results of the forward pass do not suit the operands");
  const Value query = a.operands[0], key = a.operands[1], value = a.operands[2];
  const Value g = reshape(gradient.value(), query.shape());
  const int64_t last = g.rank() - 1;
  const Value expected =
      reduce(ScalarOp::Add, reshape(gradient.computed() * out.computed(), g.shape()), {last});
  const Value weights = exp(a.scores() - reshape(log_sum.value(), expected.shape()));
  const Value slopes = weights * (matmul(g, transposed(value)) - expected) * a.op.scale;
  const auto summed = [&](Value parts, Ref operand) {
    if (parts.rank() > 4) parts = reshape(reduce(ScalarOp::Add, parts, {2}), operand.shape());
    return heads_inside(call, parts, a.dtype);
  };
  return {heads_inside(call, reshape(matmul(slopes, key), a.shape), a.dtype),
          summed(matmul(transposed(slopes), query), a.key),
          summed(matmul(transposed(weights), g), a.value)};
}

// Their backward passes stay with PyTorch, and so do the calls that these follow.
Returns cuda_attention(const Site& call) {
  const Attending a = for_kernel(call, "cuda", "attn_bias");
  const bool efficient = call.op() == "_scaled_dot_product_efficient_attention";
  // The flash kernel aligns its triangle with the last key.
  decline_unless(!a.op.causal || a.query.extent(2) == a.key.extent(2) ||
                     call.op() != "_scaled_dot_product_flash_attention",
                 "it is causal, and the keys and the query differ in length");
  const Value mixed = a.result();
  Returns results =
      efficient ? heads_inside(call, mixed, a.dtype)
      : a.shape == a.query.shape()
          ? call.fresh_like(mixed, a.query)
          : call.fresh(mixed, a.dtype, preserved_strides({a.shape, a.query.strides()}));
  results.values.resize(efficient ? 4 : 9, {call.withheld().handle});
  return results;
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
  rules.add("_scaled_dot_product_flash_attention_for_cpu", "default", cpu_attention);
  rules.add("_scaled_dot_product_flash_attention_for_cpu_backward", "default",
            cpu_attention_gradient);
  rules.add(
      "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention "
      "_scaled_dot_product_cudnn_attention",
      "default", cuda_attention);
  rules.add("_native_multi_head_attention", "default", multi_head_attention);
  rules.add("_transformer_encoder_layer_fwd", "default", encoder_layer);
}

}  // namespace glow::aten
