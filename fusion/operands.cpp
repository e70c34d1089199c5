#include "fusion/operands.h"

#include <ATen/core/grad_mode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <array>
#include <bit>

#include "fusion/modes.h"
#include "fusion/quantized_tensors.h"

namespace glow::fusion {
namespace {

// In the order of DType.
constexpr std::array kScalarTypes = {at::kBool, at::kByte, at::kChar,     at::kShort, at::kInt,
                                     at::kLong, at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};

constexpr c10::DispatchKeySet kPlainTensor{
    c10::DispatchKey::CPU, c10::DispatchKey::AutogradCPU, c10::DispatchKey::ADInplaceOrView,
    c10::DispatchKey::AutocastCPU, c10::DispatchKey::Negative};
constexpr c10::DispatchKeySet kQuantizedTensor{
    c10::DispatchKey::QuantizedCPU, c10::DispatchKey::AutogradCPU,
    c10::DispatchKey::ADInplaceOrView, c10::DispatchKey::AutocastCPU};
constexpr c10::DispatchKeySet kPlainCudaTensor{
    c10::DispatchKey::CUDA, c10::DispatchKey::AutogradCUDA, c10::DispatchKey::ADInplaceOrView,
    c10::DispatchKey::AutocastCUDA, c10::DispatchKey::Negative};

// Starts each item of a key, so that different sequences of values never give the same key.
enum Mark : int64_t { kNone, kBool, kInt, kDouble, kString, kDevice, kSequence, kPacked, kTensor };

bool is_subset(c10::DispatchKeySet part, c10::DispatchKeySet whole) {
  return (part.raw_repr() & ~whole.raw_repr()) == 0;
}

const char* tensor_obstacle(const at::Tensor& tensor) {
  if (!tensor.defined()) return "a tensor is undefined";
  if (tensor.is_quantized()) {
    if (!is_subset(tensor.key_set(), kQuantizedTensor))
      return "a quantized tensor is not on the CPU, or is of a special kind";
    if (const char* obstacle = quantization_obstacle(tensor)) return obstacle;
  } else if (!is_subset(tensor.key_set(), kPlainTensor) &&
             !is_subset(tensor.key_set(), kPlainCudaTensor)) {
    if (tensor.is_nested()) return "a tensor is nested";
    if (tensor.layout() != at::kStrided) return "a tensor is sparse, or has another special layout";
    if (!tensor.is_cpu() && !tensor.is_cuda()) return "a tensor is not on the CPU";
    if (tensor.is_complex()) return "a tensor is complex";
    return "a tensor is a subclass, or is wrapped by a transform such as vmap";
  }
  if (!dtype_of(tensor.scalar_type())) {
    return tensor.is_complex() ? "a tensor is complex" : "a tensor has a dtype that no backend has";
  }
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  // Asking takes a lock, which every parameter would pay for. A view may have its base's gradient.
  const auto* meta = static_cast<const torch::autograd::AutogradMeta*>(impl.autograd_meta());
  if (meta && (meta->fw_grad_ || meta->is_view_) && tensor._fw_grad(0).defined()) {
    return "a tensor carries a forward-mode gradient";
  }
  if (impl.numel() > 0) {
    if (!impl.has_storage() || !impl.storage_initialized()) return "a tensor has no storage";
    // A storage can be resized under its tensors, and a buffer from outside can start anywhere.
    const auto start = std::bit_cast<uintptr_t>(impl.unsafe_storage().data());
    // Weights that are mapped from an older safetensors file do, and processors do not mind.
    if (!impl.is_cpu() && (start & (impl.dtype().itemsize() - 1)) != 0)
      return "a tensor's elements are misaligned";
  }
  return nullptr;
}

}  // namespace

std::optional<DType> dtype_of(at::ScalarType type) {
  if (type == at::kFloat) return DType::F32;
  if (type == at::kQUInt8) return DType::U8;
  if (type == at::kQInt8) return DType::I8;
  const auto* found = std::ranges::find(kScalarTypes, type);
  if (found == kScalarTypes.end()) return std::nullopt;
  return static_cast<DType>(found - kScalarTypes.begin());
}

at::ScalarType scalar_type_of(DType dtype) { return kScalarTypes[static_cast<size_t>(dtype)]; }

bool is_number(const at::Tensor& tensor, bool source_is_number) {
  return ((source_is_number && tensor.dim() == 0) ||
          tensor.unsafeGetTensorImpl()->is_wrapped_number()) &&
         tensor.is_cpu() && !tensor.is_quantized();
}

Operands::Operands(std::span<const Source> sources, Inputs inputs, bool is_snapshot) {
  attributes_.reserve(sources.size() - inputs.size());
  for (const Source& source : sources) {
    const IValue* value = &source.constant;
    if (source.kind == Source::Kind::Input) {
      value = inputs[values.size()];
      if (!owner && value->isObject() && !is_packed(*value)) owner = &value->toObjectRef();
    } else if (source.kind == Source::Kind::Attribute) {
      value = &attributes_.emplace_back(values[source.holder]->toObjectRef().getSlot(source.slot));
    }
    values.push_back(value);
    add(*value, source.is_number);
    if (source.is_owner && !obstacle && value->isTensor())
      owner = value->unsafeToTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  }
  if (!packed.empty()) add_packed_tensors(is_snapshot);
}

void Operands::add_packed(const IValue& object) {
  std::shared_ptr<const Unpacked> contents = unpack(object);
  if (!contents) {
    obstacle =
        "PyTorch cannot give back the weights of a packed object, or they are of an old kind";
    return;
  }
  for (const Unpacked::Field& field : contents->fields) {
    if (field.value.isObject()) add_packed(field.value);
  }
  key.push_back(kPacked);
  packed.push_back(std::move(contents));
}

void Operands::add_packed_tensors(bool is_snapshot) {
  const int64_t others = std::ssize(tensors);
  for (const auto& contents : packed) {
    for (const Unpacked::Field& field : contents->fields) {
      if (!field.value.isTensor()) continue;
      const at::Tensor* tensor = &field.value.toTensor();
      if (is_snapshot && field.is_live) {
        const LastingMode lasting;
        tensor = &made_.emplace_front(tensor->clone());
      }
      add_tensor(*tensor, false);
    }
  }
  std::rotate(tensors.begin(), tensors.begin() + others, tensors.end());
}

void Operands::add_parameters(const at::Tensor& quantized) {
  auto [scale, zero_point, axis] = parameters_of(quantized);
  key.push_back(axis.value_or(-1));
  add_tensor(made_.emplace_front(std::move(scale).toTensor()), false);
  add_tensor(made_.emplace_front(std::move(zero_point).toTensor()), false);
}

void Operands::add(const IValue& value, bool is_number) {
  if (value.isTensor()) {
    add_tensor(value.toTensor(), is_number);
  } else if (value.isObject()) {
    if (is_packed(value)) add_packed(value);
  } else if (value.isNone()) {
    key.push_back(kNone);
  } else if (value.isBool()) {
    key.append({kBool, value.toBool()});
  } else if (value.isInt()) {
    key.append({kInt, value.toInt()});
  } else if (value.isDouble()) {
    key.append({kDouble, std::bit_cast<int64_t>(value.toDouble())});
  } else if (value.isString()) {
    const std::string& text = value.toStringRef();
    key.append({kString, std::ssize(text)});
    key.append(text.begin(), text.end());
  } else if (value.isDevice()) {
    key.append({kDevice, static_cast<int64_t>(value.toDevice().type()), value.toDevice().index()});
  } else if (value.isList() || value.isTuple()) {
    const auto items =
        value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef();
    key.append({kSequence, std::ssize(items)});
    for (const IValue& item : items) add(item, false);
  } else {
    obstacle = "an argument is not a tensor, a real number or a list of them";
  }
}

void Operands::add_tensor(const at::Tensor& tensor, bool source_is_number) {
  if (const char* reason = tensor_obstacle(tensor)) {
    obstacle = reason;
    return;
  }
  tensors.push_back(&tensor);
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  needs_gradient |= impl.autograd_meta() && impl.requires_grad() && at::GradMode::is_enabled();
  const auto sizes = impl.sizes(), strides = impl.strides();
  key.push_back(kTensor | static_cast<int64_t>(tensor.scalar_type()) << 8 | impl.is_neg() << 16 |
                impl.is_wrapped_number() << 17 | impl.is_cuda() << 18 | std::ssize(sizes) << 24);
  key.append(sizes.begin(), sizes.end());
  key.append(strides.begin(), strides.end());
  if (is_number(tensor, source_is_number)) {
    key.push_back(0);
    std::memcpy(&key.back(), impl.data(), impl.dtype().itemsize());
  } else if (std::exchange(device, impl.device()).value_or(impl.device()) != impl.device()) {
    obstacle = kSeveralDevices;
  }
  if (impl.is_quantized()) add_parameters(tensor);
}

const char* thread_obstacle() {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  if (!keys.excluded_.has(c10::DispatchKey::AutocastCPU)) return "autocast is on";
  if (is_subset(keys.included_, c10::default_included_set)) return nullptr;
  return keys.included_.has(c10::DispatchKey::Tracer)
             ? "the call is being traced"
             : "a dispatch mode or a transform such as vmap is active";
}

}  // namespace glow::fusion
