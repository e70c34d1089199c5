#include "fusion/views.h"

#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

namespace glow::fusion {

// The dispatcher and its checks would take as long again as making the view.
at::Tensor view_of(const at::Tensor& base, const aten::Result::View& view) {
  const int64_t offset = base.storage_offset() + view.offset;
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  if (base.is_quantized() || state.get_view_replay_enabled() ||
      c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView)) {
    return base.as_strided(view.shape, view.strides, offset);
  }
  const at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(base.storage()), base.key_set(), base.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.shape, view.strides, offset);
  using enum torch::autograd::CreationMeta;
  const auto mode = state.get_inference_mode() ? INFERENCE_MODE
                    : state.get_grad_mode()    ? DEFAULT
                                               : NO_GRAD_MODE;
  return torch::autograd::as_view(base, tensor, true, true, nullptr, nullptr, mode);
}

}  // namespace glow::fusion
