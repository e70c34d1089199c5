#include "fusion/inspect/compare.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/view_as_real.h>

#include <iomanip>

#include "torch_glow/ir/error.h"

namespace glow::fusion {
namespace {

// Loose enough for sums in another order and for half types, and tight enough for a wrong kernel.
constexpr double kTolerance = 1e-4, kHalfTolerance = 2e-2;

std::string type_in_words(const at::Tensor& tensor) {
  return tensor.defined() ? text(tensor.scalar_type(), tensor.sizes()) : "None";
}

at::Tensor real_elements(const at::Tensor& tensor) {
  if (tensor.is_quantized()) return tensor.int_repr().cpu();
  const at::Tensor dense = tensor.to_dense().cpu();
  return dense.is_complex() ? at::view_as_real(dense.resolve_conj()) : dense;
}

}  // namespace

Comparison compare(const at::Tensor& ours, const at::Tensor& theirs, const Tolerance& tolerance) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (type_in_words(ours) != type_in_words(theirs)) {
    return {.largest_error = kInfinity,
            .summary = text("it is ", type_in_words(ours), " and not ", type_in_words(theirs))};
  }
  if (!ours.defined() || ours.numel() == 0) return {.agrees = true, .summary = "it is empty"};

  const at::NoGradGuard no_gradients;
  const at::Tensor mine = real_elements(ours), expected = real_elements(theirs);
  const at::Tensor wide = expected.to(at::kDouble), magnitudes = wide.nan_to_num(0, 0, 0).abs_();
  const at::Tensor same = mine.eq(expected).logical_or_(mine.isnan().logical_and_(wide.isnan()));
  const at::Tensor errors =
      mine.to(at::kDouble).sub(wide).abs_().nan_to_num_(kInfinity, kInfinity).masked_fill_(same, 0);
  Comparison result{.elements = errors.numel(),
                    .largest_error = errors.max().item<double>(),
                    .scale = magnitudes.max().item<double>()};

  const double usual = !mine.is_floating_point()                   ? 0
                       : mine.itemsize() <= 2 || tolerance.as_half ? kHalfTolerance
                                                                   : kTolerance;
  // Eager's own loops round ties between codes differently.
  const double absolute =
      tolerance.absolute.value_or(ours.is_quantized() ? 1 : usual * result.scale);
  const at::Tensor allowed = magnitudes.mul(tolerance.relative.value_or(usual)).add_(absolute);
  // Large integers that differ may be equal as doubles.
  const at::Tensor near = errors.le(allowed).logical_and_(allowed.gt(0));
  result.differing = result.elements - near.logical_or(same).sum().item<int64_t>();
  result.agrees = result.differing == 0;
  if (result.agrees && result.largest_error == 0) {
    result.summary = "it is equal";
    return result;
  }
  result.summary = result.agrees ? "it agrees, within "
                                 : text(result.differing, " of ", result.elements,
                                        " elements differ, by up to ");
  result.summary +=
      text(std::setprecision(3), result.largest_error, " where PyTorch's reach ", result.scale);
  return result;
}

}  // namespace glow::fusion
