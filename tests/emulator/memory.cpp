#include "tests/emulator/memory.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <mutex>

#include "torch_glow/ir/error.h"

namespace glow::emulator {
namespace {

constexpr std::align_val_t kAlignment{256};
// So that an access just past an allocation does not land in the next one.
constexpr int64_t kGap = 256;

struct Allocations {
  std::mutex mutex;
  std::map<uint64_t, uint64_t> ends;
};

Allocations& allocations() {
  static Allocations& all = *new Allocations;
  return all;
}

}  // namespace

std::shared_ptr<std::byte> allocate(int64_t bytes) {
  auto* start = static_cast<std::byte*>(operator new(bytes + kGap, kAlignment));
  std::memset(start, 0xff, bytes);
  const auto address = std::bit_cast<uint64_t>(start);
  const std::scoped_lock lock(allocations().mutex);
  allocations().ends[address] = address + bytes;
  return {start, [address](std::byte* freed) {
            const std::scoped_lock freeing(allocations().mutex);
            allocations().ends.erase(address);
            operator delete(freed, kAlignment);
          }};
}

Range expect_allocated(const void* start, uint64_t bytes) {
  const auto address = std::bit_cast<uint64_t>(start);
  const std::scoped_lock lock(allocations().mutex);
  auto found = allocations().ends.upper_bound(address);
  Range range;
  if (found != allocations().ends.begin()) range = {(--found)->first, found->second};
  if (!range.holds(address, bytes)) {
    fail(bytes, " bytes are accessed at offset ", address - range.begin, " of an allocation of ",
         range.end - range.begin);
  }
  return range;
}

float from_f16(uint16_t bits) { return static_cast<float>(std::bit_cast<_Float16>(bits)); }
float from_bf16(uint16_t bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16); }
uint16_t to_f16(float x) { return std::bit_cast<uint16_t>(static_cast<_Float16>(x)); }

uint16_t to_bf16(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float to_tf32(float x) {
  return std::isfinite(x) ? std::bit_cast<float>((std::bit_cast<uint32_t>(x) + 0x1000) & ~0x1fffU)
                          : x;
}

}  // namespace glow::emulator
