#include "fusion/translation.h"

#include <ATen/Context.h>

#include "fusion/quantized_tensors.h"
#include "torch_glow/ir/error.h"

namespace glow::fusion {
namespace {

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

Importer::Importer(const Operands& operands, const Settings& settings)
    : lowering_({*dtype_of(c10::get_default_dtype_as_scalartype()),
                 device_of(operands.device.value_or(at::kCPU)),
                 at::globalContext().qEngine() == at::QEngine::QNNPACK,
                 settings.convert_fused_to_fp16, settings.clip_fp16, shifts_before_rounding}) {}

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
    return lowering_.known(number_in(tensor), *dtype_of(tensor.scalar_type()),
                           tensor.unsafeGetTensorImpl()->is_wrapped_number());
  }
  const aten::Tensor stored = next_stored(source.binding);
  if (tensor.is_quantized()) {
    const aten::Tensor scale = next_stored(source.binding);
    const aten::Tensor zero_point = next_stored(source.binding);
    lowering_.set_quantization(stored, scale, zero_point, channel_axis(tensor));
  }
  return stored;
}

}  // namespace glow::fusion
