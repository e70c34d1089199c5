#include "backends/cuda/steps/step.h"

#include "torch_glow/kernels/loop_order.h"

namespace glow::cuda {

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
  auto [definition, numbers] = source.finish(context.history);
  Step& step = steps.emplace_back();
  step.name = kernel.name;
  step.joins_previous = kernel.joins_previous;
  step.work = Launch{context.jit.request(definition), static_cast<unsigned>(source.blocks),
                     static_cast<unsigned>(source.threads), std::move(numbers)};
  for (const auto& [slot, use] : source.pointers())
    step.operands.push_back({slot, use.written, use.in_vectors, slots_[slot]});
}

void StepWriter::launch(const Body& body) {
  const Body ordered = with_ordered_loops(body);
  launch(body.inner.empty() ? pointwise_kernel(ordered, target())
                            : reduction_kernel(ordered, target()));
}

void StepWriter::call(std::string_view library, std::vector<Step::Operand> operands,
                      LibraryCall work) {
  for (Step::Operand& operand : operands) {
    operand.aligned = true;
    operand.place = slots_[operand.slot];
  }
  steps.push_back({text(library, ": ", kernel.name), std::move(operands), std::move(work)});
}

void write_steps(StepWriter& writer) {
  const Kernel& kernel = writer.kernel;
  if (!kernel.anchor) return writer.launch(kernel.body);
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

}  // namespace glow::cuda
