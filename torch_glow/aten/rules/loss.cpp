// The negative log-likelihood loss and its gradient. The other losses are pointwise work and a sum.
#include "torch_glow/aten/layers.h"
#include "torch_glow/aten/pointwise.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

enum Reduction : uint8_t { kEach, kMean, kSum };

// The targets, in the shape of the scores but with the extent 1 along the classes' axis.
struct Targets {
  explicit Targets(const Site& call);

  Ref scores;
  int64_t reduction, axis;
  Value classes, counted, weights;
};

Targets::Targets(const Site& call)
    : scores(call.tensor("self")), reduction(call.integer("reduction")), axis(scores.rank() > 1) {
  const Ref target = call.tensor("target");
  const std::optional<Ref> weight = call.optional_tensor("weight");
  const DType dtype = expect_float(expect_same_dtype({scores, weight.value_or(scores)}));
  const bool images = call.op().starts_with("nll_loss2d");
  decline_unless(reduction >= kEach && reduction <= kSum, "there is no reduction ", reduction);
  decline_unless(!scores.empty() && (images ? scores.rank() == 4 : scores.rank() == axis + 1) &&
                     target.dtype() == DType::I64 &&
                     target.shape() == without_axes(scores.shape(), {axis}),
                 "the targets do not suit scores of the shape ", Listed{scores.shape()});
  const int64_t count = scores.extent(axis);
  classes = unsqueeze(target.value(), axis);
  counted = ne(classes, call.integer("ignore_index"));
  require(~counted | (ge(classes, 0) & lt(classes, count)), "a target is out of range");
  const std::optional<Value> table = channel_vector(weight, count);
  weights = table ? take(*table, 0, classes)
                  : call.builder().fill(1.0, compute_type(dtype), classes.shape());
}

Returns loss(const Site& call) {
  const Targets t(call);
  const DType dtype = t.scores.dtype();
  const Value chosen = cast(take_along(t.scores.value(), t.axis, t.classes), t.weights.dtype());
  const Value each = where(t.counted, -chosen * t.weights, 0);
  if (t.reduction == kEach && t.axis > 0) {
    return {call.fresh(select(each, t.axis, 0), dtype),
            call.fresh(call.builder().fill(0.0, dtype), dtype)};
  }

  const Value weight = fold_all(ScalarOp::Add, where(t.counted, t.weights, 0));
  const Value total = fold_all(ScalarOp::Add, each);
  return {call.fresh(t.reduction == kMean ? total / weight : total, dtype),
          call.fresh(weight, dtype)};
}

Returns loss_gradient(const Site& call) {
  const Targets t(call);
  const Ref gradient = call.self(), weight = call.tensor("total_weight");
  const DType dtype = expect_same_dtype({t.scores, gradient, weight});
  const bool each = t.reduction == kEach && t.axis > 0;
  decline_unless(
      gradient.shape() == (each ? call.tensor("target").shape() : Shape{}) && weight.rank() == 0,
      "the gradient does not suit the loss");
  Value g = each ? unsqueeze(gradient.computed(), t.axis) : gradient.computed();
  if (t.reduction == kMean) g = g / weight.computed();
  // Narrow classes fill a vector register as well as the gradients do.
  const DType narrow = t.scores.extent(t.axis) < INT32_MAX ? DType::I32 : DType::I64;
  const Value hit = eq(cast(positions(t.scores.value(), t.axis), narrow),
                       cast(where(t.counted, t.classes, -1), narrow));
  decline_unless(t.scores.rank() < 4 ||
                     is_contiguous({t.scores.shape(), preserved_strides(t.scores.geometry())}),
                 "the scores' axes are not in order in memory");
  return call.fresh(where(hit, -g * t.weights, 0), dtype);
}

}  // namespace

void add_loss_rules(Rules& rules) {
  rules.add("nll_loss_forward nll_loss2d_forward", "default", loss);
  rules.add("nll_loss_backward nll_loss2d_backward", "default", loss_gradient);
}

}  // namespace glow::aten
