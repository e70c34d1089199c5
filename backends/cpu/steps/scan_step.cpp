// Workers divide the bundles of lines.
#include <bit>

#include "backends/cpu/codegen/scan_function.h"
#include "backends/cpu/steps/lines.h"
#include "torch_glow/kernels/loop_order.h"

namespace glow::cpu {
namespace {

// Lines that are neighbours in memory go into vectors, unless they have fewer elements than this
// between them, and a call would cost more than they do.
constexpr int64_t kLeastNeighbouring = 64;
constexpr int64_t kLongestUnrolled = 8;
constexpr int kFewestTransposed = 4;
// In bytes. The processor's prefetchers lose track of lines that share a page, and loads that miss
// then wait for stores to like addresses: up to three times as slow on Zen 5, by where the output
// is.
constexpr int64_t kLongestPrefetched = 4096;

class ScanStep final : public Step {
 public:
  ScanStep(const Kernel& kernel, Jit& jit)
      : spec_{*kernel.anchor.value().as<op::Scan>(), kernel.operands[0].type.dtype,
              kernel.result.value().type.dtype} {
    const int64_t axis = spec_.scan.axis;
    const Strides &in = kernel.operands[0].strides.value(),
                  &out = kernel.result.value().strides.value();
    Shape shape = kernel.operands[0].type.shape;
    cycles = 2 * numel(shape);
    const int64_t length = std::exchange(shape[axis], 1);
    merge_axes(shape, {in, out});

    auto side = static_cast<size_t>(std::ranges::max_element(shape) - shape.begin());
    bool neighbours = false;
    for (size_t i = 0; i < shape.size(); ++i) {
      if (shape[i] == 1 || in[i] != 1 || out[i] != 1) continue;
      neighbours = i == side || shape[i] * length >= kLeastNeighbouring;
      if (neighbours) side = i;
    }
    all_ = {.length = length,
            .breadth = std::exchange(shape[side], 1),
            .in_along = in[axis],
            .out_along = out[axis],
            .in_across = in[side],
            .out_across = out[side]};
    lines_ = Lines(shape, {in, out});
    choose_bundle(neighbours, jit.target);
    bundles_ = ceil_div(all_.breadth, all_.span);
    most_shares = bundles_ * lines_.count();
    function_ = scan_function(jit, spec_);
  }

  void run(const Worker& worker) const override {
    const Range mine = worker.share(most_shares);
    if (mine.size() == 0) return;
    ScanArguments arguments = all_;
    int64_t passed = mine.begin / bundles_ * bundles_;
    lines_.for_each({mine.begin / bundles_, ceil_div(mine.end, bundles_)},
                    [&](const int64_t* offsets) {
                      arguments.in = worker.slots[0] + offsets[0] * size_of(spec_.from);
                      arguments.out = worker.slots[1] + offsets[1] * size_of(spec_.to);
                      arguments.begin = std::max<int64_t>(mine.begin - passed, 0);
                      arguments.end = std::min(mine.end - passed, bundles_);
                      function_(arguments);
                      passed += bundles_;
                    });
  }

 private:
  void choose_bundle(bool neighbours, const Target& target) {
    const int64_t breadth = all_.breadth;
    const ScalarOp combine = spec_.scan.combine;
    const bool is_extreme = combine == ScalarOp::Min || combine == ScalarOp::Max;
    const DType element = spec_.scan.positions ? spec_.from : spec_.to;
    const int lanes = target.lanes(size_of(element) == 8 ? DType::F64 : DType::F32);
    spec_.long_lines = all_.length > INT32_MAX;
    const bool is_dense = all_.in_along == 1 && all_.out_along == 1;
    // One chain of additions is slower than several, unless it spares scalar conversions.
    const bool fills_vectors =
        all_.length >= int64_t{2} * lanes && (is_extreme || !is_float(element) || is_half(element));
    spec_.along = is_dense && (fills_vectors || all_.length <= kLongestUnrolled);
    const bool in_order = !is_extreme && is_float(element);
    const bool is_short = all_.length <= kLongestUnrolled;
    const bool are_joined = all_.in_across == all_.length && all_.out_across == all_.length;
    // A few lines must leave a second worker something.
    const int64_t most = lines_.count() > 1 ? breadth : ceil_div(breadth, 2);
    const int width = vector_width(target.lanes(DType::F64), most);
    if (is_dense && width >= kFewestTransposed && all_.length > 1 &&
        (is_short ? are_joined : in_order)) {
      spec_.along = false;
      all_.span = spec_.width = width;
      if (is_short) spec_.short_length = static_cast<int>(all_.length);
      spec_.run = is_short ? spec_.short_length : target.lanes(DType::F64);
      spec_.prefetches =
          !is_short && are_joined && all_.length * size_of(spec_.from) <= kLongestPrefetched;
    } else if (spec_.along) {
      spec_.width = is_half(element) && !is_extreme ? target.lanes(DType::F64) : lanes;
      if (!fills_vectors) spec_.short_length = static_cast<int>(all_.length);
      all_.span = 1;
    } else if (neighbours) {
      const auto even = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(breadth)));
      // Three narrow elements are loaded into a register that the step before still uses.
      const bool is_one_vector = breadth < 4 && size_of(spec_.from) != 2;
      spec_.width = static_cast<int>(is_one_vector ? breadth : std::min<int64_t>(lanes, even));
      const int64_t part = ceil_div(breadth, ceil_div(breadth, kMostScanLines));
      all_.span = std::min(breadth, round_up(part, spec_.width));
      const int64_t vectors = ceil_div(all_.span, spec_.width);
      spec_.vectors = vectors > kMostScanVectors ? 0 : static_cast<int>(vectors);
    } else {
      // A few lines overlap their chains of latency.
      all_.span = spec_.vectors = static_cast<int>(std::min(most, kMostScanVectors));
    }
  }

  ScanSpec spec_;
  ScanArguments all_;
  Lines lines_;
  int64_t bundles_ = 0;  // At each of the starts that `lines_` gives.
  Function<ScanArguments> function_;
};

}  // namespace

std::unique_ptr<Step> make_scan_step(const Kernel& kernel, const StepContext& context) {
  return std::make_unique<ScanStep>(kernel, context.jit);
}

}  // namespace glow::cpu
