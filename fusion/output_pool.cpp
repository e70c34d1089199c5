#include "fusion/output_pool.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <bit>
#include <list>
#include <unordered_map>

#include "fusion/host.h"
#include "torch_glow/runtime/mutex.h"
#include "torch_glow/runtime/pages.h"

namespace glow::fusion {
namespace {

// From this size on, glibc may map a block on its own.
constexpr int64_t kLeastPooled = 128 << 10;

// 0 for a size that is not pooled. Sizes within a sixteenth of each other often share blocks.
int64_t block_bytes(int64_t bytes) {
  if (bytes < kLeastPooled) return 0;
  return round_up(bytes, static_cast<int64_t>(std::bit_floor<uint64_t>(bytes)) / 16);
}

class OutputPool {
 public:
  void* take(int64_t bytes) {
    std::unique_lock lock(mutex_);
    std::list<Block> taken;
    const auto found = std::ranges::find(idle_, bytes, &Block::bytes);
    if (found != idle_.end()) {
      taken.splice(taken.end(), idle_, found);
      room_ += bytes;
    } else {
      lock.unlock();
      taken.push_back({bytes, allocate_on_huge_pages(torch_host(), bytes)});
      lock.lock();
    }
    void* start = taken.front().memory.get();
    lent_.emplace(start, std::move(taken));
    return start;
  }

  // A tensor's destructor calls this, so it allocates nothing.
  void give_back(void* start) {
    const std::scoped_lock lock(mutex_);
    idle_.splice(idle_.begin(), lent_.extract(start).mapped());
    change_room(-idle_.front().bytes);
  }

  void allow(int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    change_room(bytes);
  }

 private:
  struct Block {
    int64_t bytes = 0;
    std::shared_ptr<std::byte> memory;
  };

  void change_room(int64_t bytes) {
    for (room_ += bytes; room_ < 0; idle_.pop_back()) room_ += idle_.back().bytes;
  }

  Mutex mutex_;
  std::list<Block> idle_;  // The one that was used last comes first, as a cache may still hold it.
  std::unordered_map<void*, std::list<Block>> lent_;  // One block in each list.
  int64_t room_ = 0;                                  // The allowances, less what is idle.
};

// Never destroyed, since tensors may outlive the library's other objects.
OutputPool& output_pool = *new OutputPool;

}  // namespace

OutputAllowance::~OutputAllowance() {
  if (bytes_ > 0) output_pool.allow(-bytes_);
}

void OutputAllowance::cover(const std::vector<int64_t>& output_bytes) {
  int64_t total = 0;
  for (const int64_t bytes : output_bytes) total += calls_ * block_bytes(bytes);
  if (total > bytes_) output_pool.allow(total - std::exchange(bytes_, total));
}

at::Tensor empty_output(const Shape& shape, const Strides& strides, at::ScalarType type) {
  const int64_t bytes = numel(shape) * static_cast<int64_t>(c10::elementSize(type));
  if (block_bytes(bytes) == 0) return at::detail::empty_strided_cpu(shape, strides, type);
  void* start = output_pool.take(block_bytes(bytes));
  c10::DataPtr data(start, start, [](void* block) { output_pool.give_back(block); }, at::kCPU);
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, std::move(data),
                       c10::GetCPUAllocator(), /*resizable=*/true);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(type));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides);
  return tensor;
}

}  // namespace glow::fusion
