#include "backends/cpu/steps/lines.h"

namespace glow::cpu {
namespace {

// Lines that are scanned side by side: a few to overlap their chains of latency, and many when they
// are neighbours in memory.
constexpr int64_t kFewLines = 4, kManyLines = 256;

template <typename T, typename Sum, typename Fold>
class ScanStep final : public Step {
 public:
  ScanStep(const Kernel& kernel, Fold fold) : fold_(fold) {
    const int64_t axis = kernel.anchor.value().as<op::Scan>()->axis;
    Strides in = kernel.operands[0].strides.value(), out = kernel.result.value().strides.value();
    Shape shape = kernel.operands[0].type.shape;
    cycles = 2 * numel(shape);
    length_ = std::exchange(shape[axis], 1);
    along_ = {in[axis], out[axis]};

    size_t side = axis;
    for (size_t other = 0; other < shape.size(); ++other) {
      if (shape[other] > 1) side = other;
    }
    across_ = {in[side], out[side]};
    breadth_ = shape[side];
    bundle_ = out[side] == 1 ? kManyLines : kFewLines;
    // A third tensor counts the lines.
    Strides counter(shape.size());
    counter[side] = bundle_;
    in[side] *= bundle_;
    out[side] *= bundle_;
    shape[side] = ceil_div(breadth_, bundle_);
    lines_ = Lines(shape, {in, out, counter});
  }

  void run(const Worker& worker) const override {
    lines_.for_each(worker.share(lines_.count()), [&](const int64_t* offsets) {
      const T* in = reinterpret_cast<const T*>(worker.slots[0]) + offsets[0];
      T* out = reinterpret_cast<T*>(worker.slots[1]) + offsets[1];
      const int64_t count = std::min(bundle_, breadth_ - offsets[2]);
      if (count == 1) return scan<1>(in, out, 1, across_);
      if (count == kFewLines) return scan<kFewLines>(in, out, kFewLines, across_);
      if (across_.in == 1 && across_.out == 1) return scan<kManyLines>(in, out, count, {1, 1});
      scan<kManyLines>(in, out, count, across_);
    });
  }

 private:
  struct StridePair {
    int64_t in = 0, out = 0;
  };

  template <int64_t kMost>
  [[gnu::always_inline]] void scan(const T* __restrict in, T* __restrict out, int64_t count,
                                   StridePair across) const {
    std::array<Sum, kMost> sums;
    for (int64_t i = 0; i < count; ++i) sums[i] = out[i * across.out] = in[i * across.in];
    const StridePair along = along_;
    for (int64_t step = length_; step > 1; --step) {
      in += along.in;
      out += along.out;
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i)
        out[i * across.out] = static_cast<T>(sums[i] = fold_(sums[i], in[i * across.in]));
    }
  }

  Fold fold_;
  Lines lines_;
  int64_t length_ = 0, breadth_ = 0, bundle_ = 0;
  StridePair along_, across_;
};

}  // namespace

std::unique_ptr<Step> make_scan_step(const Kernel& kernel) {
  return with_element_type(kernel.operands[0].type.dtype, [&]<typename T>(T) {
    using Sum = std::conditional_t<std::is_integral_v<T>, T, double>;
    return with_fold<Sum>(kernel.anchor.value().as<op::Scan>()->combine,
                          [&]<typename Fold>(Fold fold) -> std::unique_ptr<Step> {
                            return std::make_unique<ScanStep<T, Sum, Fold>>(kernel, fold);
                          });
  });
}

}  // namespace glow::cpu
