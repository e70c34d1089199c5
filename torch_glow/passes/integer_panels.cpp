#include "torch_glow/passes/integer_panels.h"

namespace glow {

Value run_bounds(Value packed, int64_t panel) {
  constexpr int64_t kSteps = kRunDepth / kWordDepth;
  const int64_t runs = numel(packed.shape()) / (panel * kRunDepth);
  const Value weights = reshape(packed, {runs, kSteps, 2 * panel, 2});
  const Value zero = packed.builder->fill(int64_t{0}, DType::I16);
  // The codes of one sign may all meet the greatest code, and the others 0.
  Value above = zero, below = zero, pairs = zero;
  for (int64_t step = 0; step < kSteps; ++step) {
    const Value words = slice(weights, 1, step, 1);
    const Value a = cast(slice(words, 3, 0, 1), DType::I16),
                b = cast(slice(words, 3, 1, 1), DType::I16);
    const Value positive = maximum(a, 0) + maximum(b, 0), negative = positive - (a + b);
    above = above + positive;
    below = below + negative;
    pairs = maximum(pairs, maximum(positive, negative));
  }
  const auto flag = [&](Value sums, int greatest_code, int bit) {
    const Value most = reshape(reduce(ScalarOp::Max, sums, {2}), {runs});
    return cast(gt(most, INT16_MAX / greatest_code), DType::U8) * bit;
  };
  const Value sets = maximum(above, below);
  return flag(sets, 255, kSetOverflows) | flag(pairs, 255, kPairOverflows) |
         flag(sets, 127, kSetOfSmallCodesOverflows);
}

}  // namespace glow
