#include "fusion/translation.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/native/ConvUtils.h>

#include "fusion/quantized_tensors.h"
#include "fusion/tape.h"
#include "torch_glow/ir/error.h"

namespace glow::fusion {
namespace {

bool uses_onednn(const aten::VolumeConvolution& conv) {
  const auto stand_in = [&](const Shape& shape) -> at::Tensor {
    return at::detail::empty_strided_cpu(shape, Strides(shape.size()), scalar_type_of(conv.dtype));
  };
  const auto sizes = [](const Shape& shape) { return c10::fromIntArrayRefSlow(shape); };
  using at::native::ConvBackend;
  const ConvBackend chosen = at::native::select_conv_backend(
      stand_in(conv.input), stand_in(conv.weight), std::nullopt, sizes(conv.stride),
      sizes(conv.padding), sizes(conv.dilation), conv.transposed, sizes(conv.output_padding),
      conv.groups, std::nullopt);
  return chosen == ConvBackend::Mkldnn || chosen == ConvBackend::MkldnnTranspose;
}

Scalar number_in(const at::Tensor& tensor) {
  const at::Scalar number = tensor.item();
  if (number.isBoolean()) return number.toBool();
  return number.isFloatingPoint() ? Scalar(number.toDouble()) : Scalar(number.toLong());
}

aten::Device device_of(c10::Device device) {
  return {c10::DeviceTypeName(device.type(), true), device.index()};
}

}  // namespace

aten::Argument plain_argument(const IValue& value) {
  if (value.isNone()) return {};
  if (value.isBool()) return {value.toBool()};
  if (value.isInt()) return {value.toInt()};
  if (value.isDouble()) return {value.toDouble()};
  if (value.isString()) return {value.toStringRef()};
  decline_unless(value.isDevice(), "an argument is a ", value.tagKind());
  return {device_of(value.toDevice())};
}

c10::Device torch_device(const aten::Device& device) {
  return {c10::Device(device.type).type(), static_cast<c10::DeviceIndex>(device.index)};
}

Importer::Importer(const Operands& operands, const Settings& settings, Tape* tape)
    : tape_(tape),
      lowering_({*dtype_of(c10::get_default_dtype_as_scalartype()),
                 device_of(operands.device.value_or(at::kCPU)),
                 at::globalContext().qEngine() == at::QEngine::QNNPACK,
                 settings.convert_fused_to_fp16, settings.clip_fp16, shifts_before_rounding,
                 uses_onednn}) {}

aten::Tensor Importer::next_stored(Binding binding) {
  const at::Tensor& tensor = **tensors_++;
  return lowering_.input(next_input_++, {*dtype_of(tensor.scalar_type()), tensor.sizes().vec()},
                         tensor.strides().vec(), binding);
}

aten::Tensor Importer::next(const Source& source) {
  const at::Tensor& tensor = **tensors_;
  if (is_number(tensor, source.is_number)) {
    ++next_input_;
    ++tensors_;
    const aten::Tensor number = lowering_.known(number_in(tensor), *dtype_of(tensor.scalar_type()),
                                                tensor.unsafeGetTensorImpl()->is_wrapped_number());
    if (tape_) tape_->tensors[number.id] = {tensor, Binding::Frozen, true};
    return number;
  }
  const aten::Tensor stored = next_stored(source.binding);
  if (tensor.is_quantized()) {
    const aten::Tensor scale = next_stored(source.binding);
    const aten::Tensor zero_point = next_stored(source.binding);
    lowering_.set_quantization(stored, scale, zero_point, channel_axis(tensor));
  }
  if (tape_)
    tape_->tensors[stored.id] = {tensor.is_neg() ? tensor._neg_view() : tensor, source.binding};
  return stored;
}

void Importer::identify(const aten::Record& record, const IValue& object, Binding binding) {
  if (tape_)
    tape_->objects[record] = {object, binding == Binding::Frozen ? binding : Binding::Live};
}

size_t Importer::form_of(aten::Tensor tensor) const {
  if (tensor == aten::Tensor{}) return 0;  // A result that is not computed.
  return c10::get_hash(lowering_.shape(tensor), lowering_.strides(tensor));
}

std::vector<aten::Argument> Importer::apply(const aten::Call& call) {
  std::vector<aten::Argument> results = lowering_.apply(call);
  if (tape_) {
    tape_->calls.push_back(
        {std::string(call.op), std::string(call.overload), call.arguments, results, call.origin});
  }
  return results;
}

aten::Lowered Importer::finish(std::span<const aten::Tensor> results) {
  if (tape_) tape_->results.assign(results.begin(), results.end());
  return lowering_.finish(results);
}

}  // namespace glow::fusion
