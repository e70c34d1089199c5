#include "fusion/overlap.h"

#include <algorithm>

#include "torch_glow/ir/types.h"

namespace glow::fusion {
namespace {

// From a tensor's first element to just past its last.
struct Bytes {
  uintptr_t start = 0, end = 0;
  bool is_written = false;
};

Bytes bytes_of(const at::Tensor* tensor) {
  if (tensor == nullptr || tensor->numel() == 0) return {};
  const c10::TensorImpl& impl = *tensor->unsafeGetTensorImpl();
  const auto sizes = impl.sizes(), strides = impl.strides();
  int64_t last = 0;
  for (size_t axis = 0; axis < sizes.size(); ++axis) last += (sizes[axis] - 1) * strides[axis];
  const auto start = reinterpret_cast<uintptr_t>(impl.data());
  return {start, start + (last + 1) * impl.itemsize()};
}

}  // namespace

bool may_overlap_itself(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return false;
  Axes order = order_of(tensor.strides().vec());
  std::ranges::reverse(order);
  int64_t covered = 1;
  for (const int64_t axis : order) {
    if (tensor.size(axis) <= 1) continue;
    if (tensor.stride(axis) < covered) return true;
    covered += (tensor.size(axis) - 1) * tensor.stride(axis);
  }
  return false;
}

bool may_overlap_another(std::span<const at::Tensor* const> tensors,
                         std::span<const size_t> written) {
  if (written.empty() || tensors.size() == 1) return false;
  c10::SmallVector<Bytes, 16> ranges;
  for (const at::Tensor* tensor : tensors) ranges.push_back(bytes_of(tensor));
  for (const size_t index : written) ranges[index].is_written = true;
  std::ranges::sort(ranges, {}, &Bytes::start);
  uintptr_t any_end = 0, written_end = 0;
  for (const Bytes& range : ranges) {
    if (range.start < (range.is_written ? any_end : written_end)) return true;
    any_end = std::max(any_end, range.end);
    if (range.is_written) written_end = std::max(written_end, range.end);
  }
  return false;
}

}  // namespace glow::fusion
