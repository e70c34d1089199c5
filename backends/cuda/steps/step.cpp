#include "backends/cuda/steps/step.h"

#include <algorithm>

#include "torch_glow/kernels/loop_order.h"

namespace glow::cuda {
namespace {

// These bound a joint kernel's code and its static shared memory.
constexpr size_t kMostParts = 32;
constexpr int64_t kMostSharedBytes = 32 << 10;

Source loop_kernel(const Body& body, const Target& target) {
  const Body ordered = with_ordered_loops(body);
  return body.inner.empty() ? pointwise_kernel(ordered, target) : reduction_kernel(ordered, target);
}

std::vector<Step::Operand> operands_of(const Source& source, std::span<const Place> slots) {
  std::vector<Step::Operand> operands;
  for (const auto& [slot, use] : source.pointers())
    operands.push_back({slot, use.written, use.in_vectors, slots[slot]});
  return operands;
}

Launch launch_of(std::span<const Part> parts, const StepContext& context) {
  auto [definition, numbers, blocks] = kernel_of(parts);
  return {context.jit.request(definition), static_cast<unsigned>(blocks),
          static_cast<unsigned>(parts[0].threads), std::move(numbers)};
}

// Neighbouring loop kernels that are independent, and too small to fill the GPU, are one launch.
class JointStep {
 public:
  JointStep(const StepContext& context, std::vector<Step>& steps)
      : context_(context), steps_(steps) {}

  void add(const Kernel& kernel) {
    const Source source = loop_kernel(kernel.body, {kernel.slots, context_.gpu.multiprocessors});
    const std::vector<Step::Operand> operands = operands_of(source, kernel.slots);
    Part part = source.finish(context_.history);
    const size_t arguments = operands.size() + part.numbers.size() + 1;
    if (!parts_.empty() &&
        (parts_.size() == kMostParts || part.threads != parts_[0].threads ||
         std::max(part.blocks, parts_[0].blocks) > context_.gpu.multiprocessors ||
         arguments_ + arguments > kMostArguments ||
         shared_bytes_ + source.shared_bytes > kMostSharedBytes || waits(kernel, operands))) {
      finish();
    }
    if (parts_.empty()) step_ = {.name = kernel.name, .joins_previous = true};
    step_.joins_previous &= kernel.joins_previous;
    step_.operands.insert(step_.operands.end(), operands.begin(), operands.end());
    parts_.push_back(std::move(part));
    arguments_ += arguments;
    shared_bytes_ += source.shared_bytes;
  }

  void finish() {
    if (parts_.empty()) return;
    if (parts_.size() > 1) step_.name += text(", and ", parts_.size() - 1, " more");
    step_.work = launch_of(parts_, context_);
    steps_.push_back(std::move(step_));
    parts_.clear();
    arguments_ = shared_bytes_ = 0;
  }

 private:
  bool waits(const Kernel& kernel, const std::vector<Step::Operand>& operands) const {
    return std::ranges::any_of(operands, [&](const Step::Operand& own) {
      return std::ranges::any_of(step_.operands, [&](const Step::Operand& other) {
        return other.written && other.place.buffer == own.place.buffer &&
               !(own.written && kernel.joins_previous);
      });
    });
  }

  const StepContext& context_;
  std::vector<Step>& steps_;
  Step step_;
  std::vector<Part> parts_;
  size_t arguments_ = 0;
  int64_t shared_bytes_ = 0;
};

void write_anchor(StepWriter& writer) {
  const Kernel& kernel = writer.kernel;
  const Node& anchor = *kernel.anchor;
  if (anchor.is<op::MatMul>())
    return write_matmul(writer, kernel.operands[0], kernel.operands[1], kernel.body);
  if (anchor.is<op::Conv>()) return write_convolution(writer);
  if (anchor.is<op::Attention>()) return write_attention(writer);
  if (anchor.is<op::Recurrence>()) return write_recurrence(writer);
  if (anchor.is<op::Scan>()) return write_scan(writer);
  if (anchor.is<op::ArgSort>()) return write_sort(writer);
  ensure(anchor.is<op::Scatter>(), "the CUDA backend has no step for ", kernel.name);
  write_scatter(writer);
}

}  // namespace

int32_t StepWriter::scratch(int64_t bytes) {
  slots_.push_back({static_cast<int32_t>(buffers_.size()), 0});
  buffers_.push_back({Buffer::Kind::Temporary, 0, bytes});
  return static_cast<int32_t>(slots_.size()) - 1;
}

int32_t StepWriter::shifted(int32_t slot, int64_t bytes) {
  slots_.push_back({slots_[slot].buffer, slots_[slot].byte_offset + bytes});
  return static_cast<int32_t>(slots_.size()) - 1;
}

void StepWriter::launch(const Source& source) {
  Step& step = steps.emplace_back(Step{kernel.name, operands_of(source, slots_)});
  step.work = launch_of(std::array{source.finish(context.history)}, context);
}

void StepWriter::launch(const Body& body) { launch(loop_kernel(body, target())); }

void StepWriter::call(std::string_view library, std::vector<Step::Operand> operands,
                      LibraryCall work) {
  for (Step::Operand& operand : operands) {
    operand.aligned = true;
    operand.place = slots_[operand.slot];
  }
  steps.push_back({text(library, ": ", kernel.name), std::move(operands), std::move(work)});
}

std::vector<Step> write_steps(Schedule& schedule, const StepContext& context) {
  std::vector<Step> steps;
  JointStep joint(context, steps);
  for (const Kernel& kernel : schedule.kernels) {
    if (!kernel.anchor) {
      joint.add(kernel);
      continue;
    }
    joint.finish();
    StepWriter writer(kernel, context, schedule.buffers, steps);
    write_anchor(writer);
  }
  joint.finish();
  return steps;
}

}  // namespace glow::cuda
