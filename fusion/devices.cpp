#include "fusion/devices.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "fusion/host.h"

namespace glow::fusion {
namespace {

c10::Device cuda_device(int index) { return {at::kCUDA, static_cast<c10::DeviceIndex>(index)}; }

// The one in use now, which a program may have replaced with its own.
c10::Allocator* allocator() { return at::detail::getCUDAHooks().getCUDADeviceAllocator(); }

class TorchDevices final : public Devices {
 public:
  TorchDevices() {
    decline_unless(at::hasCUDA(), "PyTorch finds no GPU, or was built without CUDA");
    at::globalContext().lazyInitDevice(at::kCUDA);
  }

  int current() const override { return cuda().getDevice().index(); }

  void* stream(int device) const override {
    return cuda().getStreamNativeHandle(cuda().getStream(cuda_device(device)));
  }

  std::shared_ptr<std::byte> allocate(int device, int64_t bytes) const override {
    const c10::DeviceGuard guard(cuda_device(device));
    Block block{std::make_shared<c10::DataPtr>(allocator()->allocate(bytes))};
    auto* start = static_cast<std::byte*>(block.data->get());
    return {start, std::move(block)};
  }

  void share(int device, const std::shared_ptr<std::byte>& memory) const override {
    cuda().recordDataPtrOnStream(*std::get_deleter<Block>(memory)->data,
                                 cuda().getStream(cuda_device(device)));
  }

 private:
  // A deleter, since that is where a shared pointer lets one find its owner again.
  struct Block {
    void operator()(std::byte* /*start*/) { data = nullptr; }
    std::shared_ptr<c10::DataPtr> data;
  };

  static const c10::impl::DeviceGuardImplInterface& cuda() {
    return *c10::impl::getDeviceGuardImpl(at::kCUDA);
  }
};

}  // namespace

const Devices& torch_devices() {
  static const Devices& devices = *new TorchDevices;
  return devices;
}

const char* settle_device(Operands& operands, const Operands& frozen, const Settings& settings) {
  if (!operands.device) operands.device = frozen.device;
  if (frozen.device && frozen.device != operands.device) return kSeveralDevices;
  const bool on_gpu = operands.device && operands.device->is_cuda();
  const bool is_chosen = settings.backend == "CUDA" || (on_gpu && settings.backend == "Auto");
  if (on_gpu) {
    if (!is_chosen) return "a tensor is not on the CPU, and the backend is not CUDA";
    if (!c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastCUDA))
      return "autocast is on";
  }
  if (is_chosen) {
    const Placement placement = placement_of(operands);
    operands.key.append(
        {placement.device, placement.tf32_matmul, placement.tf32_conv, placement.deterministic});
  }
  return nullptr;
}

// Eager keeps the full precision of CPU tensors whatever CUDA's switches say, and so do we.
Placement placement_of(const Operands& operands) {
  const at::Context& context = at::globalContext();
  Placement placement{.deterministic = context.deterministicAlgorithms()};
  if (!operands.device || !operands.device->is_cuda()) return placement;
  const auto allows_tf32 = [&](at::Float32Op op) {
    return context.float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
  };
  placement.device = operands.device->index();
  placement.tf32_matmul = allows_tf32(at::Float32Op::MATMUL);
  placement.tf32_conv = allows_tf32(at::Float32Op::CONV);
  return placement;
}

at::Tensor empty_on_device(int device, c10::IntArrayRef shape, c10::IntArrayRef strides,
                           at::ScalarType type) {
  const c10::DeviceGuard guard(cuda_device(device));
  return at::detail::empty_strided_generic(shape, strides, allocator(),
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA), type);
}

}  // namespace glow::fusion
