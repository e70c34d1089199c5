#include "backends/cuda/steps/step.h"

#include <algorithm>
#include <set>

#include "backends/cuda/steps/joining.h"
#include "torch_glow/kernels/loop_order.h"

namespace glow::cuda {
namespace {

// The checks that one kernel asserts.
constexpr size_t kMostAsserted = 128;

Source loop_kernel(const Body& body, const Target& target) {
  const Body ordered = with_ordered_loops(body);
  return body.inner.empty() ? pointwise_kernel(ordered, target) : reduction_kernel(ordered, target);
}

// How many matmuls in a row, around this kernel, are alike and share their left operand.
int count_siblings(std::span<const Kernel> kernels, size_t index) {
  const auto left_of = [](const Kernel& kernel) { return kernel.slots[kernel.operands[0].slot]; };
  const Kernel& own = kernels[index];
  if (!own.anchor || !own.anchor->is<op::MatMul>()) return 1;
  const auto differs = [&](const Kernel& other) {
    return other.info.name != own.info.name || left_of(other).buffer != left_of(own).buffer;
  };
  const auto before = kernels.first(index), after = kernels.subspan(index);
  return static_cast<int>(
      (std::find_if(before.rbegin(), before.rend(), differs) - before.rbegin()) +
      (std::ranges::find_if(after, differs) - after.begin()));
}

void write_assertions(Schedule& schedule, const StepContext& context, std::vector<Step>& steps) {
  while (!schedule.checks.empty()) {
    Kernel kernel{.info = {.name = "assertion", .method = "assertion", .result = {DType::Bool}}};
    for (; !schedule.checks.empty() && kernel.slots.size() < kMostAsserted;
         schedule.checks.pop_back())
      kernel.slots.push_back({schedule.checks.back(), 0});
    StepWriter writer(kernel, context, schedule.buffers, steps);
    writer.launch(assertion_kernel(writer.target()));
  }
}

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
  ensure(anchor.is<op::Scatter>(), "the CUDA backend has no step for ", kernel.info.name);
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

bool StepWriter::is_given(int32_t slot) const {
  const Buffer::Kind kind = buffers_[slots_[slot].buffer].kind;
  return kind == Buffer::Kind::Input || kind == Buffer::Kind::Table;
}

// A kernel's steps are timed together, and the first stands for all their work.
KernelInfo StepWriter::next_info() {
  KernelInfo info = kernel.info;
  info.joins_previous = std::exchange(has_steps_, true);
  if (info.joins_previous) info.operations = info.bytes = 0;
  return info;
}

void StepWriter::launch(const Source& source) {
  Step& step =
      steps.emplace_back(Step{.info = next_info(), .joins_previous = kernel.joins_previous});
  std::vector<bool> given(slots_.size());
  for (const auto& [slot, use] : source.pointers()) {
    step.operands.push_back({slot, use.written, use.in_vectors, slots_[slot]});
    given[slot] = is_given(slot);
  }
  step.work = Launch{{std::make_shared<Part>(source.finish(context.history, given))}};
}

void StepWriter::launch(const Body& body) { launch(loop_kernel(body, target())); }

void StepWriter::call(std::string_view library, std::vector<Step::Operand> operands,
                      LibraryCall work) {
  for (Step::Operand& operand : operands) {
    operand.aligned = true;
    operand.place = slots_[operand.slot];
  }
  KernelInfo info = next_info();
  info.name.insert(0, text(library, ": "));
  info.method.insert(0, text(library, ' '));
  steps.push_back({std::move(info), std::move(operands), std::move(work)});
}

std::vector<Step> write_steps(Schedule& schedule, const StepContext& context) {
  std::vector<Step> steps;
  std::set<int32_t> unwritten(schedule.checks.begin(), schedule.checks.end());
  for (size_t i = 0; i < schedule.kernels.size(); ++i) {
    const Kernel& kernel = schedule.kernels[i];
    StepWriter writer(kernel, context, schedule.buffers, steps);
    writer.siblings = count_siblings(schedule.kernels, i);
    kernel.anchor ? write_anchor(writer) : writer.launch(kernel.body);
    for (const Place& place : kernel.slots) unwritten.erase(place.buffer);
    if (context.asserts && unwritten.empty()) write_assertions(schedule, context, steps);
  }
  steps = join_steps(std::move(steps), context.gpu.multiprocessors);
  for (Step& step : steps) {
    auto* launch = std::get_if<Launch>(&step.work);
    if (launch == nullptr) continue;
    KernelText kernel = kernel_of(launch->parts, context.gpu.multiprocessors);
    *launch = {{},
               context.jit.request(kernel),
               static_cast<unsigned>(kernel.blocks),
               static_cast<unsigned>(kernel.threads),
               std::move(kernel.numbers)};
  }
  return steps;
}

}  // namespace glow::cuda
