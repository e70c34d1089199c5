#include "fusion/plan.h"

#include <ATen/ops/full.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "fusion/devices.h"
#include "fusion/overlap.h"
#include "fusion/quantized_tensors.h"
#include "fusion/views.h"
#include "torch_glow/ir/error.h"
#include "torch_glow/passes/split_updates.h"

namespace glow::fusion {
namespace {

// Whether a write to its memory does all that `copy_` would, but for counting a version.
bool is_plainly_writable(const at::Tensor& tensor) {
  return !tensor.is_neg() && !tensor.is_quantized();
}

}  // namespace

Plan::Plan(Translation translation, size_t output_count, const Operands& frozen, Compiler& compiler,
           const Placement& placement, OutputAllowance& allowance)
    : frozen_(frozen),
      device_(placement.device),
      sizes_(std::move(translation.sizes)),
      untracked_(std::move(translation.untracked)),
      results_(std::move(translation.lowered.results)),
      quantized_(std::move(translation.lowered.quantized)),
      kinds_(std::move(translation.kinds)),
      tensor_operators_(translation.tensor_operators) {
  verdicts_.assign(results_.begin() + static_cast<int64_t>(output_count), results_.end());
  results_.resize(output_count);
  if (translation.detaches) {
    for (const aten::Result& result : results_) {
      if (result.storage == aten::Result::Storage::Input) detached_.push_back(result.index);
    }
  }

  for (const auto& [input, output] : translation.lowered.write_backs)
    writes_.push_back({input, output});
  constexpr const char* kFrozenWrite = "it writes to a frozen weight";
  Graph& graph = translation.lowered.graph;
  std::vector<Update> updates;
  for (Node& node : graph.nodes) {
    auto* input = std::get_if<op::Input>(&node.op);
    if (!input) continue;
    const auto write = std::ranges::find(writes_, input->index, &Write::input);
    if (write == writes_.end()) continue;
    decline_unless(input->binding != Binding::Frozen, kFrozenWrite);
    input->binding = Binding::Activation;
    // A guard that fails needs the inputs as they were.
    if (verdicts_.empty() && input->strides == graph.outputs[write->output].strides)
      updates.push_back({write->input, write->output});
  }
  for (const Write& write : writes_) {
    const int64_t index = write.input - std::ssize(frozen_.tensors);
    decline_unless(index >= 0, kFrozenWrite);
    written_.push_back(index);
  }
  std::vector<const void*> weights;
  for (const at::Tensor* tensor : frozen_.tensors) {
    if (!tensor->is_cpu()) break;
    weights.push_back(tensor->unsafeGetTensorImpl()->data());
  }
  if (!writes_.empty()) {
    std::vector<Update> all;
    for (const Write& write : writes_) all.push_back({write.input, write.output});
    changes_.emplace(graph, all, device_ == Placement::kHost);
  }
  const bool may_patch = device_ == Placement::kHost;
  if (may_patch) write_in_patches(graph, updates);
  Placement with_weights = placement;
  with_weights.frozen = weights;
  with_weights.updates = updates;
  executable_ = compiler.compile_at(graph, with_weights);
  if (may_patch && write_in_patches(graph, updates)) {
    with_weights.updates = updates;
    executable_ = compiler.compile_at(graph, with_weights);
  }
  add_buffers(graph);
  if (device_ != Placement::kHost) return;
  std::vector<int64_t> output_bytes;
  for (size_t i = 0; i < buffers_.size(); ++i) {
    if (!buffers_[i].input) output_bytes.push_back(graph[graph.outputs[i].node].type.bytes());
  }
  allowance.cover(output_bytes);
}

// Changes the graph where all of an input would be copied for the sake of a part: by any
// executable, or by the one that has been made.
bool Plan::write_in_patches(Graph& graph, std::vector<Update>& updates) {
  const auto in_place = executable_ ? executable_->outputs_in_place() : std::vector<int64_t>();
  std::vector<Update> copied;
  for (const Write& write : writes_) {
    if (!write.part && std::ranges::count(in_place, write.output) == 0 &&
        std::ranges::count(quantized_, write.output, &aten::QuantizedOutput::output) == 0) {
      copied.push_back({write.input, write.output});
    }
  }
  if (copied.empty()) return false;
  const std::vector<Patch> patches =
      split_updates(graph, copied, executable_ ? Waste::Any : Waste::Stored);
  const auto is_patched = [&](const auto& whole) {
    return std::ranges::count(patches, whole.input, &Patch::input) > 0;
  };
  std::erase_if(writes_, is_patched);
  std::erase_if(updates, is_patched);
  for (const auto& [input, output, place, window] : patches) {
    const TensorType& type = graph[graph.outputs[output].node].type;
    writes_.push_back({input, output, {{type.shape, place.strides, place.offset}}});
    if (!window) continue;
    windows_.push_back({*window, input, place.offset * size_of(type.dtype)});
    if (verdicts_.empty()) updates.push_back({*window, output});
  }
  return !patches.empty();
}

void Plan::add_buffers(const Graph& graph) {
  for (const Output& output : graph.outputs) {
    const TensorType& type = graph[output.node].type;
    buffers_.push_back({scalar_type_of(type.dtype), type.shape, output.strides});
  }
  for (const int64_t output : executable_->outputs_in_place()) {
    const Write& write = *std::ranges::find(writes_, output, &Write::output);
    Buffer& buffer = buffers_[output];
    buffer.input = write.input;
    if (write.part) buffer.byte_offset = write.part->offset * size_of(*dtype_of(buffer.type));
  }
}

at::Tensor Plan::allocate(const Buffer& buffer) const {
  if (device_ == Placement::kHost) return empty_output(buffer.shape, buffer.strides, buffer.type);
  return empty_on_device(device_, buffer.shape, buffer.strides, buffer.type);
}

const at::Tensor& Plan::input(const Operands& operands, int64_t index) const {
  const int64_t frozen = std::ssize(frozen_.tensors);
  return index < frozen ? *frozen_.tensors[index] : *operands.tensors[index - frozen];
}

const char* Plan::operand_obstacle(const Operands& operands) const {
  for (const size_t index : written_) {
    const at::Tensor& tensor = *operands.tensors[index];
    if (may_overlap_itself(tensor)) return "an input that is written overlaps itself";
    // Writing it back would raise, when other inputs had been written.
    if (tensor.is_inference() && !c10::InferenceMode::is_enabled())
      return "an inference tensor is written outside inference mode";
  }
  if (may_overlap_another({operands.tensors.data(), operands.tensors.size()}, written_))
    return "an input that is written overlaps another input";
  for (const int64_t index : detached_) {
    if (input(operands, index).requires_grad()) return "it detaches a tensor that needs gradients";
  }
  return nullptr;
}

const char* Plan::run(const Operands& operands, int threads, Outputs& outputs, bool dry) const {
  if (const char* obstacle = operand_obstacle(operands)) return obstacle;
  // The targets come first, since asking for one moves memory that is copied on write.
  c10::SmallVector<at::Tensor, 8> buffers;
  c10::SmallVector<void*, 8> targets;
  for (const Buffer& buffer : buffers_) {
    const bool in_place =
        buffer.input && !dry && is_plainly_writable(input(operands, *buffer.input));
    buffers.push_back(in_place ? input(operands, *buffer.input) : allocate(buffer));
    if (in_place) before_direct_write(buffers.back());
    auto* start = static_cast<std::byte*>(buffers.back().unsafeGetTensorImpl()->mutable_data());
    targets.push_back(in_place ? start + buffer.byte_offset : start);
  }
  // Even a frozen weight moves, when it is put into shared memory.
  c10::SmallVector<const void*, 128> sources;
  for (const Operands* part : {&frozen_, &operands}) {
    for (const at::Tensor* tensor : part->tensors) {
      sources.push_back(tensor->unsafeGetTensorImpl()->data());
    }
  }
  if (Journal* journal = changes_ && !dry ? Journal::innermost() : nullptr) {
    changes_->announce(*journal, [&](int64_t index) -> auto& { return input(operands, index); },
                       {sources.data(), sources.size()});
  }
  // A window may have the number of an input that only `changes_` still reads.
  for (const Window& window : windows_) {
    const void* start = input(operands, window.input).unsafeGetTensorImpl()->data();
    sources.resize(window.index);
    sources.push_back(static_cast<const std::byte*>(start) + window.byte_offset);
  }
  if (dry) {
    executable_->prepare({sources.data(), sources.size()}, threads);
  } else if (!executable_->run({sources.data(), sources.size()}, {targets.data(), targets.size()},
                               threads)) {
    return "the data holds a bad value, such as an index out of range";
  }

  const auto tensor_of = [&](const aten::Result& result) {
    const at::Tensor& base = result.storage == aten::Result::Storage::Output
                                 ? buffers[result.index]
                                 : input(operands, result.index);
    return result.view ? view_of(base, *result.view) : base;
  };
  for (const aten::Result& verdict : verdicts_) {
    const at::Tensor held = tensor_of(verdict);
    if (!dry && !*(held.is_cpu() ? held : held.cpu()).const_data_ptr<bool>()) throw GuardFailed();
  }
  const auto parameter = [&](const aten::QuantizedOutput::Parameter& source) -> IValue {
    if (const auto* result = std::get_if<aten::Result>(&source)) return tensor_of(*result);
    return std::visit([](auto number) { return IValue(number); }, std::get<Scalar>(source));
  };
  for (const auto& [output, scale, zero_point, axis] : quantized_)
    buffers[output] =
        as_quantized(buffers[output], {parameter(scale), parameter(zero_point), axis});
  if (!dry) {
    for (const Write& write : writes_) {
      const at::Tensor& written = input(operands, write.input);
      if (written.is_same(buffers[write.output])) {
        written.unsafeGetTensorImpl()->bump_version();
      } else {
        (write.part ? view_of(written, *write.part) : written).copy_(buffers[write.output]);
      }
    }
  }
  const size_t first = outputs.size();
  for (const aten::Result& result : results_) outputs.push_back(tensor_of(result));
  for (const size_t index : untracked_) outputs[first + index] = outputs[first + index].detach();
  for (const auto& [index, number] : sizes_) {
    at::Tensor& size = outputs[first + index];
    if (size.is_cpu()) continue;
    // Fetching it waits for the device, and cannot be captured.
    size = number.isNone()
               ? size.cpu()
               : at::full(size.sizes(), number.toScalar(), size.options().device(at::kCPU));
  }
  return nullptr;
}

Outputs Plan::written(const Operands& operands) const {
  Outputs tensors;
  for (const size_t index : written_) tensors.push_back(*operands.tensors[index]);
  return tensors;
}

CompiledGroup Plan::describe(const std::string& backend,
                             const std::vector<Operator>& operators) const {
  CompiledGroup group{
      backend, {}, tensor_operators_, reported_kernels(executable_->kernels(), operators)};
  for (const Symbol kind : kinds_) group.kinds.emplace_back(kind.toQualString());
  return group;
}

}  // namespace glow::fusion
