#include "fusion/quantized_tensors.h"

#include <ATen/ops/full.h>
#include <ATen/ops/quantize_per_tensor.h>
#include <ATen/quantized/QTensorImpl.h>

#include <limits>

namespace glow::fusion {
namespace {

template <typename Kind>
const Kind& quantizer_as(const at::QuantizerPtr& quantizer) {
  return *static_cast<const Kind*>(quantizer.get());
}

at::QuantizerPtr quantizer_of(const at::Tensor& tensor) {
  return static_cast<at::QTensorImpl*>(tensor.unsafeGetTensorImpl())->quantizer();
}

// PyTorch's allocator aligns a block to 64 bytes, which takes longer than all the rest.
template <typename T>
at::Tensor holding(T number) {
  auto* held = new T(number);
  c10::DataPtr data(held, held, [](void* start) { delete static_cast<T*>(start); }, at::kCPU);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), sizeof(T), std::move(data)),
      c10::DispatchKeySet(c10::DispatchKey::CPU), caffe2::TypeMeta::Make<T>());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({});
  return tensor;
}

template <typename T>
T number_from(const c10::IValue& value) {
  return value.isTensor() ? *static_cast<const T*>(value.unsafeToTensorImpl()->data())
                          : value.to<T>();
}

}  // namespace

const char* quantization_obstacle(const at::Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  if (type != at::kQUInt8 && type != at::kQInt8) return "a tensor is quantized, but not to 8 bits";
  const at::QuantizerPtr quantizer = quantizer_of(tensor);
  if (const auto* each = dynamic_cast<const at::PerChannelAffineQuantizer*>(quantizer.get())) {
    const bool fits = each->qscheme() == at::kPerChannelAffine && each->axis() >= 0 &&
                      each->axis() < tensor.dim() &&
                      each->scales().sizes().equals({tensor.size(each->axis())}) &&
                      each->zero_points().sizes() == each->scales().sizes();
    return fits ? nullptr : "a tensor lacks a scale and an integer zero point for each channel";
  }
  const auto* whole = dynamic_cast<const at::PerTensorAffineQuantizer*>(quantizer.get());
  const int64_t least = type == at::kQInt8 ? -128 : 0;
  using Limits = std::numeric_limits<float>;
  const bool fits = whole && whole->scale() >= Limits::min() && whole->scale() <= Limits::max() &&
                    whole->zero_point() >= least && whole->zero_point() <= least + 255;
  return fits ? nullptr : "a tensor's scale or zero point is out of range";
}

std::optional<int64_t> channel_axis(const at::Tensor& tensor) {
  const at::QuantizerPtr quantizer = quantizer_of(tensor);
  if (quantizer->qscheme() == at::kPerTensorAffine) return std::nullopt;
  return quantizer_as<at::PerChannelAffineQuantizer>(quantizer).axis();
}

QuantizationParameters parameters_of(const at::Tensor& tensor) {
  const at::QuantizerPtr quantizer = quantizer_of(tensor);
  if (quantizer->qscheme() == at::kPerTensorAffine) {
    const auto& whole = quantizer_as<at::PerTensorAffineQuantizer>(quantizer);
    return {holding(whole.scale()), holding(whole.zero_point())};
  }
  const auto& each = quantizer_as<at::PerChannelAffineQuantizer>(quantizer);
  return {each.scales(), each.zero_points(), each.axis()};
}

bool shifts_before_rounding() {
  const at::Tensor tie = at::full({1}, 0.5, at::kFloat);
  return at::quantize_per_tensor(tie, 1.0, 1, at::kQUInt8).int_repr().item<uint8_t>() == 2;
}

at::Tensor as_quantized(const at::Tensor& codes, const QuantizationParameters& parameters) {
  const auto& [scale, zero_point, axis] = parameters;
  const at::ScalarType type = c10::toQIntType(codes.scalar_type());
  at::Tensor tensor = at::detail::make_tensor<at::QTensorImpl>(
      c10::Storage(codes.storage()), c10::DispatchKeySet(c10::DispatchKey::QuantizedCPU),
      c10::scalarTypeToTypeMeta(type),
      axis ? at::make_per_channel_affine_quantizer(scale.toTensor(), zero_point.toTensor(), *axis,
                                                   type)
           : at::make_per_tensor_affine_quantizer(number_from<double>(scale),
                                                  number_from<int64_t>(zero_point), type));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(codes.sizes(), codes.strides());
  return tensor;
}

}  // namespace glow::fusion
