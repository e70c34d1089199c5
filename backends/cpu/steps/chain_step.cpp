#include "backends/cpu/steps/chain_step.h"

#include "backends/cpu/steps/geometry.h"
#include "torch_glow/kernels/layouts.h"

namespace glow::cpu {
namespace {

// Workers make the lines at their borders twice. With fewer of their own than this, or more windows
// in a chain, that costs more than the cache gives.
constexpr int64_t kLeastLines = 6, kMostWindows = 2;
// A shorter line leaves tiles half empty.
constexpr int64_t kLeastPixels = 4 * kTileRows;

bool makes_lines(const Kernel& kernel, const StepContext& context) {
  if (!kernel.anchor || !kernel.anchor->is<op::Conv>() || context.sparse_weights(kernel))
    return false;
  const Target& target = context.jit.target;
  const TensorType &result = kernel.anchor->type, &weights = kernel.operands[1].type;
  return result.rank() == 4 && result.shape[3] >= kLeastPixels &&
         kernel.anchor->as<op::Conv>()->tile.empty() &&
         (is_narrow(kernel, target) || (weights.shape[0] == 1 && is_in_panels(kernel, target)));
}

// The lines of its input that one line of a convolution spans.
int64_t span_of(const Kernel& kernel) {
  const Windows::Axis down = Windows::axes_of(kernel)[1];
  return (down.window - 1) * down.dilation + 1;
}

int64_t line_bytes(const Kernel& kernel) { return byte_stride(kernel.operands[0], 2); }

// Whether all that the producer stores is the consumer's input, pixel for pixel.
bool feeds(const Kernel& producer, const Kernel& consumer) {
  const Body& body = producer.body;
  const Access& input = consumer.operands[0];
  const Shape& shape = producer.anchor.value().type.shape;
  if (body.stores.size() != 1 || input.type.shape != shape || shape[2] == 1 ||
      !same_placement(shape, input.strides.value(), dense_strides(shape, channels_last(4)))) {
    return false;
  }
  const Place &stored = producer.slots[body.stores[0].slot], &read = consumer.slots[input.slot];
  return stored.buffer == read.buffer && stored.byte_offset == read.byte_offset &&
         body.stores[0].index ==
             Index::of(body.outer[0].variable) * shape[1] + Index::of(body.outer[1].variable);
}

class ChainStep final : public Step {
 public:
  ChainStep(std::span<const Kernel> kernels, const StepContext& context) {
    size_t slots = 0;
    for (const Kernel& kernel : kernels) {
      Stage& stage = stages_.emplace_back();
      stage.step = is_narrow(kernel, context.jit.target) ? make_depthwise_step(kernel, context)
                                                         : make_product_lines(kernel, context);
      stage.first_slot = std::exchange(slots, slots + kernel.slots.size());
      stage.stored_slot = stage.first_slot + kernel.body.stores[0].slot;
      stage.down = Windows::axes_of(kernel)[1];
      stage.lines = kernel.anchor.value().type.shape[0] * stage.down.positions;
      stage.span = span_of(kernel);
      stage.line_bytes = line_bytes(kernel);
      cycles += stage.step->cycles;
      scratch_bytes = std::max(scratch_bytes, round_up(stage.step->scratch_bytes, 64));
    }
    for (Stage& stage : std::span(stages_).subspan(1))
      stage.ring = std::exchange(scratch_bytes, scratch_bytes + round_up(stage.ring_bytes(), 64));
    state_ = std::exchange(scratch_bytes, scratch_bytes + 8 * (slots + stages_.size()));
    slots_ = slots;
    phases = std::ssize(stages_);
  }

  // So many workers that each has few lines go through the stages together, one phase for each.
  void run(const Worker& worker) const override {
    const int64_t lines = stages_.back().lines;
    if (lines < kLeastLines * worker.size) {
      const Stage& stage = stages_[worker.phase];
      Worker part = worker;
      part.slots += stage.first_slot;
      return stage.step->run(part);
    }
    if (worker.phase > 0) return;
    auto* slots = reinterpret_cast<std::byte**>(worker.scratch + state_);
    auto* made = reinterpret_cast<int64_t*>(slots + slots_);
    std::copy_n(worker.slots, slots_, slots);
    std::fill_n(made, stages_.size(), 0);
    const Range share = worker.share(lines);
    for (int64_t line = share.begin; line < share.end; ++line)
      make({worker, slots, made}, stages_.size() - 1, line);
  }

 private:
  struct Stage {
    std::unique_ptr<LineStep> step;
    size_t first_slot = 0, stored_slot = 0;
    Windows::Axis down;
    int64_t lines = 0;
    // The last `span` lines of its input lie in the scratch memory, from `ring` on.
    int64_t span = 1, line_bytes = 0, ring = 0;

    int64_t ring_bytes() const { return span * line_bytes; }
  };

  struct Progress {
    const Worker& worker;
    std::byte** slots;
    int64_t* made;  // For each stage, the line after the last that it has made.
  };

  void make(const Progress& progress, size_t number, int64_t line) const {
    const Stage& stage = stages_[number];
    Worker part = progress.worker;
    part.slots = progress.slots + stage.first_slot;
    if (number == 0) return stage.step->run_line(part, line, 0);

    const Windows::Axis& down = stage.down;
    const int64_t image = line / down.positions * down.extent;
    const int64_t top = line % down.positions * down.stride - down.pad;
    std::byte* ring = progress.worker.scratch + stage.ring;
    int64_t& next = progress.made[number - 1];
    for (next = std::max(next, image + std::clamp<int64_t>(top, 0, down.extent));
         next < image + std::min(top + stage.span, down.extent); ++next) {
      progress.slots[stages_[number - 1].stored_slot] =
          ring + (next % stage.span - next) * stage.line_bytes;
      make(progress, number - 1, next);
    }
    progress.slots[stage.first_slot] = ring;
    stage.step->run_line(part, line, stage.ring_bytes());
  }

  std::vector<Stage> stages_;
  size_t slots_ = 0;
  int64_t state_ = 0;  // Where the scratch memory holds a Progress's arrays.
};

}  // namespace

void link_chains(Schedule& schedule, const StepContext& context) {
  const Target& target = context.jit.target;
  std::vector<int> uses(schedule.buffers.size());
  for (const Kernel& kernel : schedule.kernels) {
    for (const Place& place : kernel.slots) ++uses[place.buffer];
  }
  int64_t cached = 0, windows = 0;
  for (size_t i = 1; i < schedule.kernels.size(); ++i) {
    const Kernel& producer = schedule.kernels[i - 1];
    Kernel& consumer = schedule.kernels[i];
    if (!makes_lines(producer, context) || !makes_lines(consumer, context) ||
        !feeds(producer, consumer)) {
      continue;
    }
    if (!producer.takes_lines)
      std::tie(cached, windows) = std::pair(producer.operands[1].type.bytes(), 0);
    const int64_t span = span_of(consumer);
    cached += consumer.operands[1].type.bytes() + span * line_bytes(consumer);
    windows += span > 1 ? 1 : 0;
    const int32_t link = consumer.slots[0].buffer;
    const Buffer& buffer = schedule.buffers[link];
    // Only a depthwise step finds several lines in a ring.
    const op::Conv& conv = *consumer.anchor.value().as<op::Conv>();
    const bool reads_ring = is_narrow(consumer, target) ||
                            (span == 1 && conv.pad_before[0] == 0 && conv.pad_after[0] == 0);
    consumer.joins_previous = consumer.takes_lines =
        reads_ring && buffer.kind == Buffer::Kind::Temporary && uses[link] == 2 &&
        buffer.bytes >= target.l2_bytes && cached <= target.l2_bytes * 3 / 4 &&
        windows <= kMostWindows;
  }
}

std::unique_ptr<Step> make_chain_step(std::span<const Kernel> kernels, const StepContext& context) {
  return std::make_unique<ChainStep>(kernels, context);
}

}  // namespace glow::cpu
