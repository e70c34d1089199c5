#include "fusion/journal.h"

#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <ranges>

#include "fusion/overlap.h"

namespace glow::fusion {
namespace {

constinit thread_local Journal* innermost_journal = nullptr;
constinit WriteListener write_listener = nullptr;

// Keeping a part takes about 1 us, as copying so many bytes does.
constexpr int64_t kBytesPerPart = 32 << 10;

// Whether its sizes and strides say all about where its elements are.
bool is_only_memory(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() && tensor.layout() == at::kStrided &&
         !tensor.is_nested() && !tensor.is_quantized() &&
         !tensor.key_set().has(c10::DispatchKey::Python);
}

}  // namespace

Journal::Journal(std::vector<at::Tensor> tensors) {
  for (at::Tensor& tensor : tensors) {
    if (is_only_memory(tensor) && std::cmp_greater(tensor.nbytes(), kBytesPerPart)) {
      budget_ += static_cast<int64_t>(tensor.nbytes());
      watched_.push_back(std::move(tensor));
    } else {
      keep(std::move(tensor));
    }
  }
  outer_ = std::exchange(innermost_journal, this);
}

Journal::~Journal() { innermost_journal = outer_; }

Journal* Journal::innermost() { return innermost_journal; }

bool Journal::watches(const at::Tensor& tensor) const {
  return tensor.defined() && tensor.has_storage() &&
         std::ranges::any_of(watched_, [&](const auto& each) { return each.is_alias_of(tensor); });
}

void Journal::before_write(const at::Tensor& part) {
  if (!watches(part)) return;
  const int64_t cost = std::max(kBytesPerPart, part.numel() * part.element_size());
  if (cost >= budget_ || !is_only_memory(part) || may_overlap_itself(part))
    return before_write_near(part);
  budget_ -= cost;
  // The part itself may get another shape or other memory before the call fails.
  keep(part.detach());
}

void Journal::before_write_near(const at::Tensor& tensor) {
  if (!watches(tensor)) return;
  std::erase_if(watched_, [&](const at::Tensor& each) {
    if (!each.is_alias_of(tensor)) return false;
    keep(each);
    return true;
  });
}

void Journal::before_any_write() {
  for (at::Tensor& tensor : std::exchange(watched_, {})) keep(std::move(tensor));
}

void Journal::keep(at::Tensor tensor) {
  const at::NoGradGuard no_gradients;
  // `copy_` would refuse to put back an expanded tensor.
  for (int64_t axis = 0; is_only_memory(tensor) && axis < tensor.dim(); ++axis) {
    if (tensor.stride(axis) == 0 && tensor.size(axis) > 1) tensor = tensor.narrow(axis, 0, 1);
  }
  at::Tensor elements = tensor.clone();
  kept_.emplace_back(std::move(tensor), std::move(elements));
}

void Journal::undo() const {
  for (const auto& [place, elements] : kept_ | std::views::reverse) {
    // Only that mode may write an inference tensor, which a refused write has changed all the same.
    const c10::InferenceMode inference(place.is_inference());
    const at::NoGradGuard no_gradients;
    place.copy_(elements);
  }
}

void set_write_listener(WriteListener listener) { write_listener = listener; }

void before_direct_write(const at::Tensor& tensor) {
  if (write_listener != nullptr) write_listener(tensor);
}

}  // namespace glow::fusion
