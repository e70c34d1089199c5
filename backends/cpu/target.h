#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "torch_glow/ir/types.h"

namespace glow::cpu {

// The instructions that multiply bytes.
enum class IntegerDot : uint8_t {
  None,
  Pairs,      // x86 adds two products, and saturates at 16 bits.
  Vnni,       // The others add four into 32 bits.
  ArmSigned,  // Both factors are signed.
  ArmMixed,
};

// All that code generation and blocking know of a processor.
struct Target {
  std::string cpu, features;  // As LLVM spells them.
  int vector_bytes = 16;
  int vector_registers = 16;
  int64_t l2_bytes = 512 << 10;
  // Whether vector additions issue beside the multiply-adds, on units of their own.
  bool spare_adders = false;
  // If given, code is generated for this other architecture, and cannot be run.
  std::string foreign_triple;
  IntegerDot integer_dot = IntegerDot::None;
  int64_t l1_bytes = 32 << 10;
  bool bf16_dot = false;    // Whether one instruction adds two products of BF16 numbers to an F32.
  bool bf16_tiles = false;  // Whether it has AMX, which only PyTorch uses.

  int lanes(DType dtype) const { return vector_bytes / static_cast<int>(size_of(dtype)); }
  // Packed weights are cut into panels of two vectors.
  int64_t panel_bytes() const { return int64_t{2} * vector_bytes; }
  int64_t panel(DType dtype) const { return panel_bytes() / size_of(dtype); }
};

const Target& host_target();
// The host as if it lacked each feature whose name, in LLVM, starts with one of these.
Target host_target_without(const std::vector<std::string_view>& prefixes);

}  // namespace glow::cpu
