#pragma once

#include <cstdint>
#include <memory>

namespace glow::emulator {

struct Range {
  uint64_t begin = 0, end = 0;
  bool holds(uint64_t address, uint64_t bytes) const {
    return address >= begin && address < end && bytes <= end - address;
  }
};

// Device memory, filled with NaNs.
std::shared_ptr<std::byte> allocate(int64_t bytes);

// The allocation that holds these bytes. Throws if none does.
Range expect_allocated(const void* start, uint64_t bytes);

float from_f16(uint16_t bits);
float from_bf16(uint16_t bits);
uint16_t to_f16(float x);
uint16_t to_bf16(float x);
// To nearest, with ties away from 0.
float to_tf32(float x);

}  // namespace glow::emulator
