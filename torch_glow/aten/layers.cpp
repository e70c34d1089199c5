#include "torch_glow/aten/layers.h"

#include <algorithm>

#include "torch_glow/aten/pointwise.h"
#include "torch_glow/ir/composites.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

Value matrix_product(Value a, Value b) {
  const int64_t depth = a.extent(a.rank() - 1);
  decline_unless(depth == b.extent(b.rank() - 2), a.node().type, " and ", b.node().type,
                 " cannot be multiplied");
  if (is_float(a.dtype())) return matmul(a, b);
  const Value terms = unsqueeze(a, a.rank()) * unsqueeze(b, b.rank() - 2);
  return select(reduce(ScalarOp::Add, terms, {terms.rank() - 2}), terms.rank() - 2, 0);
}

}  // namespace

std::optional<Value> computed(const std::optional<Ref>& x) {
  return x ? std::optional(x->computed()) : std::nullopt;
}

std::optional<Value> channel_vector(const std::optional<Ref>& x, int64_t count) {
  decline_unless(!x || x->shape() == Shape{count}, "expected a vector of ", count, " elements");
  return computed(x);
}

Axes normalized_axes(const Site& call) {
  const Shape tail = call.integers("normalized_shape"), &shape = call.self().shape();
  decline_unless(!tail.empty() && tail.size() <= shape.size() &&
                     std::equal(tail.rbegin(), tail.rend(), shape.rbegin()),
                 Listed{shape}, " does not end in ", Listed{tail});
  for (const char* name : {"weight", "bias"}) {
    decline_unless(!call.has(name) || call.tensor(name).shape() == tail,
                   "a parameter is not of the shape ", Listed{tail});
  }
  return axes_from(std::ssize(shape) - std::ssize(tail), std::ssize(shape));
}

DType layer_dtype(Ref x, const std::vector<Ref>& parameters) {
  const DType dtype = expect_float(x.dtype());
  const DType theirs = parameters.empty() ? dtype : expect_same_dtype(parameters);
  decline_unless(theirs == dtype || theirs == compute_type(dtype), "the parameters are of ", theirs,
                 ", but the input is of ", dtype);
  return dtype;
}

DType layer_dtype(const Site& call) { return layer_dtype(call.self(), call.other_tensors()); }

Value channel_affine(const Site& call, Value x) {
  const auto spread = [&](std::string_view name) -> std::optional<Value> {
    const std::optional<Value> vector = channel_vector(call.optional_tensor(name), x.extent(1));
    return vector ? std::optional(per_channel(*vector, x.rank())) : vector;
  };
  return affine(x, spread("weight"), spread("bias"));
}

Moments moments(const Site& call, Value x, const Axes& axes) {
  if (x.dtype() != DType::F32 || !call.on_cpu() || numel(x.shape()) == 0) {
    const Value centre = mean(x, axes), centred = x - centre;
    return {centre, mean(centred * centred, axes)};
  }
  // In one pass, and from one of the elements, so that the difference of the two moments keeps all
  // the digits of an F32 however far the mean is from 0.
  Value sample = x;
  for (int64_t axis : axes) sample = slice(sample, axis, 0, 1);
  sample = cast(sample, DType::F64);
  const Value origin = where(lt(abs(sample), kInfinity), sample, 0);
  const Value offsets = cast(x, DType::F64) - origin, squares = offsets * offsets;
  // One after the other, the two sums share a kernel.
  const Value sum = reduce(ScalarOp::Add, offsets, axes);
  const Value sum_of_squares = reduce(ScalarOp::Add, squares, axes);
  const int64_t count = numel(x.shape()) / numel(sum.shape());
  const Value first = sum / count, second = sum_of_squares / count;
  return {origin + first, maximum(second - first * first, 0)};
}

Returns wanted_gradients(const Site& call, std::initializer_list<Ref> gradients) {
  const std::vector<int64_t> mask = call.integers("output_mask");
  decline_unless(mask.size() == gradients.size(), "expected a flag for each gradient");
  Returns returns(gradients);
  for (size_t i = 0; i < mask.size(); ++i) {
    if (mask[i] == 0) returns.values[i].held = None{};
  }
  return returns;
}

Value product(Value a, Value b) {
  decline_unless(a.rank() > 0 && b.rank() > 0, "a 0-dim tensor is no matrix");
  decline_unless(a.dtype() == b.dtype() && a.dtype() != DType::Bool, a.dtype(), " and ", b.dtype(),
                 " cannot be multiplied");
  Value result =
      matrix_product(a.rank() == 1 ? unsqueeze(a, 0) : a, b.rank() == 1 ? unsqueeze(b, 1) : b);
  if (a.rank() == 1) result = regroup(result, result.rank() - 2, 1, {});
  return b.rank() == 1 ? regroup(result, result.rank() - 1, 1, {}) : result;
}

Value linear(Value x, Ref weight, const std::optional<Ref>& bias) {
  decline_unless(weight.rank() == 1 || weight.rank() == 2, "the weight is no matrix");
  const Value result = product(x, transpose(weight.value(), 0, weight.rank() - 1));
  if (!bias) return result;
  expect_same_dtype({weight, *bias});
  decline_unless(weight.rank() == 2 && bias->rank() <= 2, "the bias does not suit the weight");
  return result + broadcast(bias->computed(), result.shape());
}

bool approximates_gelu(const Site& call) {
  const std::string form = call.string("approximate", "none");
  decline_unless(form == "none" || form == "tanh", "there is no approximation ", form);
  return form == "tanh";
}

}  // namespace glow::aten
