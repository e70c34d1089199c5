#include <bit>

#include "backends/cpu/steps/tiles.h"
#include "backends/cpu/steps/windows.h"

namespace glow::cpu {
namespace {

// Enough independent sums to cover a multiply-add's latency.
constexpr int64_t kMostPixels = 8;

// The most pixels per tile among the counts that repeat the fewest at the end of a row.
int64_t choose_pixels(int64_t positions, int64_t most) {
  int64_t best = std::min(positions, most);
  for (int64_t pixels = best; pixels > 0 && pixels >= most - 2; --pixels) {
    if (round_up(positions, pixels) < round_up(positions, best)) best = pixels;
  }
  return best;
}

class DepthwiseStep final : public Step {
 public:
  DepthwiseStep(const Kernel& kernel, const StepContext& context) {
    const Target& target = context.jit.target;
    const Access& weights = kernel.operands[1];
    std::vector<Windows::Axis> axes = Windows::axes_of(kernel);
    along_ = axes.back();
    axes.pop_back();
    windows_ = Windows(axes);
    channels_ = weights.type.shape[0];
    lines_ = numel(kernel.anchor.value().type.shape) / (channels_ * along_.positions);
    weight_row_bytes_ = along_.window * channels_ * size_of(weights.type.dtype);

    auto [epilogue, parameters] = context.generalize(kernel.body, true);
    parameters_ = std::move(parameters);
    const int lanes = target.lanes(compute_type(weights.type.dtype));
    const int64_t room = std::clamp<int64_t>(target.vector_registers - along_.window - 1,
                                             kMostPixels / 2, kMostPixels);
    DepthwiseSpec spec{
        kernel.operands[0].type.dtype,
        weights.type.dtype,
        static_cast<int>(std::min<int64_t>(lanes, std::bit_floor<uint64_t>(channels_))),
        choose_pixels(along_.positions, room),
        along_.window,
        along_.stride,
        along_.dilation,
        0,
        0,
        std::move(epilogue)};
    plan_row(context.jit, spec);
    scratch_bytes = windows_.taps() * static_cast<int64_t>(8 + sizeof(DepthwiseRow));
    cycles = lines_ * along_.positions * ceil_div(channels_, lanes) *
             (windows_.taps() * along_.window + cost(kernel.body)) / 2;
  }

  void run(const Worker& worker) const override {
    auto* inputs = reinterpret_cast<const std::byte**>(worker.scratch);
    auto* rows = reinterpret_cast<DepthwiseRow*>(inputs + windows_.taps());
    DepthwiseArguments arguments{.rows = rows,
                                 .pixel_stride = along_.byte_stride,
                                 .channels = channels_,
                                 .bindings = {worker.slots, parameters_.data()}};
    const Range lines = worker.share(lines_);
    for (int64_t line = lines.begin; line < lines.end; ++line) {
      windows_.locate(worker.slots[0], nullptr, {line, line + 1}, inputs);
      arguments.row_count = 0;
      for (int64_t tap = 0; tap < windows_.taps(); ++tap) {
        if (inputs[tap] != nullptr)
          rows[arguments.row_count++] = {inputs[tap], worker.slots[1] + tap * weight_row_bytes_};
      }
      for (const Run& run : runs_) {
        arguments.input_offset = run.input_offset;
        arguments.tiles = run.tiles;
        arguments.row = line * along_.positions + run.pixel;
        run.function(arguments);
      }
    }
  }

 private:
  // Neighbouring tiles that meet the same padding.
  struct Run {
    Function<DepthwiseArguments> function;
    int64_t pixel = 0, tiles = 1, input_offset = 0;
  };

  void plan_row(Jit& jit, DepthwiseSpec spec) {
    const int64_t span =
        (spec.pixels - 1) * along_.stride + (along_.window - 1) * along_.dilation + 1;
    for (int64_t next = 0; next < along_.positions; next += spec.pixels) {
      const int64_t pixel = std::min(next, along_.positions - spec.pixels);
      const int64_t start = pixel * along_.stride - along_.pad;
      const int64_t first = std::clamp<int64_t>(-start, 0, span),
                    end = std::clamp(along_.extent - start, first, span);
      if (!runs_.empty() && pixel == next && first == spec.first && end == spec.end) {
        ++runs_.back().tiles;
        continue;
      }
      spec.first = first;
      spec.end = end;
      runs_.push_back(
          {depthwise_function(jit, spec), pixel, 1, (start + first) * along_.byte_stride});
    }
  }

  Windows windows_;      // All axes but the last.
  Windows::Axis along_;  // The last.
  int64_t channels_ = 0, lines_ = 0, weight_row_bytes_ = 0;
  std::vector<Run> runs_;
  std::vector<int64_t> parameters_;
};

}  // namespace

std::unique_ptr<Step> make_depthwise_step(const Kernel& kernel, const StepContext& context) {
  return std::make_unique<DepthwiseStep>(kernel, context);
}

}  // namespace glow::cpu
