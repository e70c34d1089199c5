// PyTorch's quantized tensors, taken apart into codes and parameters and put together again.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace glow::fusion {

// A scale of float64 and a zero point of int64: numbers, or tensors that are 0-dim or run along
// `axis`.
struct QuantizationParameters {
  c10::IValue scale, zero_point;
  std::optional<int64_t> axis;
};

// Why no backend can take this quantized tensor, or null.
const char* quantization_obstacle(const at::Tensor& tensor);
// Always as tensors, which a plan reads on each call.
QuantizationParameters parameters_of(const at::Tensor& tensor);
std::optional<int64_t> channel_axis(const at::Tensor& tensor);

// Asks PyTorch where `quantize_per_tensor` sends a tie.
bool shifts_before_rounding();

// Shares the memory of `codes`.
at::Tensor as_quantized(const at::Tensor& codes, const QuantizationParameters& parameters);

}  // namespace glow::fusion
