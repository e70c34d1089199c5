// A convolution whose groups are no wider than a vector: depthwise, or nearly so.

#include "backends/cpu/steps/chain_step.h"
#include "backends/cpu/steps/tiles.h"
#include "backends/cpu/steps/windows.h"
#include "torch_glow/kernels/loop_order.h"

namespace glow::cpu {
namespace {

// Enough independent sums to cover a multiply-add's latency.
constexpr int64_t kMostPixels = 8;
// Of the pointwise convolution before it.
constexpr int64_t kUsualDepth = 64;

// The most pixels per tile among the counts that repeat the fewest at the end of a row.
int64_t choose_pixels(int64_t positions, int64_t most) {
  int64_t best = std::min(positions, most);
  for (int64_t pixels = best; pixels > 0 && pixels >= most - 2; --pixels) {
    if (round_up(positions, pixels) < round_up(positions, best)) best = pixels;
  }
  return best;
}

class DepthwiseStep final : public LineStep {
 public:
  DepthwiseStep(const Kernel& kernel, const StepContext& context) {
    const Target& target = context.jit.target;
    const Access& weights = kernel.operands[1];
    std::vector<Windows::Axis> axes = Windows::axes_of(kernel);
    along_ = axes.back();
    axes.pop_back();
    windows_ = Windows(axes);
    const int64_t group = weights.type.shape[1];
    channels_ = weights.type.shape[0] * group;
    lines_ = numel(kernel.anchor.value().type.shape) / (channels_ * along_.positions);
    panel_ = target.panel(widened_type(weights.type.dtype));
    line_tiles_ = std::max<int64_t>(1, along_.positions / kTileRows);
    weight_row_bytes_ = along_.window * group * channels_ * size_of(weights.type.dtype);

    auto [epilogue, parameters] = context.generalize(kernel.body, true);
    parameters_ = std::move(parameters);
    const int lanes = target.lanes(widened_type(weights.type.dtype));
    const int64_t room = std::clamp<int64_t>(target.vector_registers - along_.window - 1,
                                             kMostPixels / 2, kMostPixels);
    DepthwiseSpec spec{kernel.operands[0].type.dtype,
                       weights.type.dtype,
                       vector_width(lanes, channels_),
                       static_cast<int>(group),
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
             (windows_.taps() * along_.window * group + cost(kernel.body)) / 2;
  }

  // The grid is that of the pointwise convolutions around it, so that each core keeps its data.
  void run(const Worker& worker) const override {
    const int64_t panels = std::max<int64_t>(1, channels_ / panel_);
    const auto [tiles, share] =
        grid_share(worker, lines_ * line_tiles_, panels, INT32_MAX, kRowPrice, kUsualDepth);
    if (share.size() == 0) return;
    const Range channels{share.begin * panel_,
                         share.end == panels ? channels_ : share.end * panel_};
    for (int64_t line = ceil_div(tiles.begin, line_tiles_); line * line_tiles_ < tiles.end; ++line)
      run_channels(worker, line, channels, 0);
  }

  void run_line(const Worker& worker, int64_t line, int64_t ring_bytes) const override {
    run_channels(worker, line, {0, channels_}, ring_bytes);
  }

 private:
  void run_channels(const Worker& worker, int64_t line, Range channels, int64_t ring_bytes) const {
    auto* inputs = reinterpret_cast<const std::byte**>(worker.scratch);
    auto* rows = reinterpret_cast<DepthwiseRow*>(inputs + windows_.taps());
    DepthwiseArguments arguments{.rows = rows,
                                 .pixel_stride = along_.byte_stride,
                                 .channels = channels_,
                                 .first_channel = channels.begin,
                                 .end_channel = channels.end,
                                 .bindings = {worker.slots, parameters_.data()}};
    const std::byte* input = worker.slots[0];
    windows_.locate(input, nullptr, {line, line + 1}, inputs);
    for (int64_t tap = 0; tap < windows_.taps(); ++tap) {
      if (inputs[tap] == nullptr) continue;
      rows[arguments.row_count++] = {
          ring_bytes > 0 ? input + (inputs[tap] - input) % ring_bytes : inputs[tap],
          worker.slots[1] + tap * weight_row_bytes_};
    }
    for (const Run& run : runs_) {
      arguments.input_offset = run.input_offset;
      arguments.tiles = run.tiles;
      arguments.row = line * along_.positions + run.pixel;
      run.function(arguments);
    }
  }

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

  int64_t panel_ = 0, line_tiles_ = 0, channels_ = 0, lines_ = 0, weight_row_bytes_ = 0;
  std::vector<Run> runs_;
  std::vector<int64_t> parameters_;
};

}  // namespace

std::unique_ptr<LineStep> make_depthwise_step(const Kernel& kernel, const StepContext& context) {
  return std::make_unique<DepthwiseStep>(kernel, context);
}

}  // namespace glow::cpu
