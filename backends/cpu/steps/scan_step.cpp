#include "backends/cpu/steps/lines.h"

namespace glow::cpu {
namespace {

// Lines that are scanned side by side: a few to overlap their chains of latency, and many when they
// are neighbours in memory.
constexpr int64_t kFewLines = 4, kManyLines = 256;

template <typename T>
using Sum = std::conditional_t<std::is_integral_v<T>, T, double>;

struct StridePair {
  int64_t in = 0, out = 0;
};

struct Bundle {
  const std::byte* in = nullptr;
  std::byte* out = nullptr;
  int64_t lines = 0, length = 0;
  StridePair along, across;
};

template <typename T, typename Fold>
void scan(Bundle bundle) {
  const T* in = reinterpret_cast<const T*>(bundle.in);
  T* out = reinterpret_cast<T*>(bundle.out);
  const auto run = [&]<int64_t kMost>(std::array<Sum<T>, kMost> sums, int64_t lines,
                                      StridePair across) {
    for (int64_t i = 0; i < lines; ++i) sums[i] = out[i * across.out] = in[i * across.in];
    for (int64_t step = bundle.length; step > 1; --step) {
      in += bundle.along.in;
      out += bundle.along.out;
#pragma GCC unroll 4
      for (int64_t i = 0; i < lines; ++i)
        out[i * across.out] = static_cast<T>(sums[i] = Fold()(sums[i], in[i * across.in]));
    }
  };
  if (bundle.lines == 1) return run.template operator()<1>({}, 1, {});
  if (bundle.lines == kFewLines)
    return run.template operator()<kFewLines>({}, kFewLines, bundle.across);
  run.template operator()<kManyLines>({}, bundle.lines, bundle.across);
}

class ScanStep final : public Step {
 public:
  explicit ScanStep(const Kernel& kernel) : element_bytes_(size_of(kernel.operands[0].type.dtype)) {
    const auto [combine, axis] = *kernel.anchor.value().as<op::Scan>();
    scan_ = with_element_type(kernel.operands[0].type.dtype, [combine = combine]<typename T>(T) {
      return with_fold<Sum<T>>(combine, []<typename Fold>(Fold) { return &scan<T, Fold>; });
    });
    Strides in = kernel.operands[0].strides.value(), out = kernel.result.value().strides.value();
    Shape shape = kernel.operands[0].type.shape;
    cycles = 2 * numel(shape);
    const int64_t length = std::exchange(shape[axis], 1);

    size_t side = axis;
    for (size_t other = 0; other < shape.size(); ++other) {
      if (shape[other] > 1) side = other;
    }
    breadth_ = shape[side];
    full_ = {nullptr,
             nullptr,
             out[side] == 1 ? kManyLines : kFewLines,
             length,
             {in[axis], out[axis]},
             {in[side], out[side]}};
    // A third tensor counts the lines.
    Strides counter(shape.size());
    counter[side] = full_.lines;
    in[side] *= full_.lines;
    out[side] *= full_.lines;
    shape[side] = ceil_div(breadth_, full_.lines);
    lines_ = Lines(shape, {in, out, counter});
  }

  void run(const Worker& worker) const override {
    lines_.for_each(worker.share(lines_.count()), [&](const int64_t* offsets) {
      Bundle bundle = full_;
      bundle.in = worker.slots[0] + offsets[0] * element_bytes_;
      bundle.out = worker.slots[1] + offsets[1] * element_bytes_;
      bundle.lines = std::min(full_.lines, breadth_ - offsets[2]);
      scan_(bundle);
    });
  }

 private:
  int64_t element_bytes_, breadth_ = 0;
  void (*scan_)(Bundle) = nullptr;
  Bundle full_;
  Lines lines_;
};

}  // namespace

std::unique_ptr<Step> make_scan_step(const Kernel& kernel) {
  return std::make_unique<ScanStep>(kernel);
}

}  // namespace glow::cpu
