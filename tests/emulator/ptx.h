// A module of PTX with one kernel, decoded.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace glow::emulator {

inline constexpr int kLanes = 32;
using Register = std::array<uint64_t, kLanes>;

struct Type {
  char kind =
      'b';  // As in PTX: b, u, s or f. A predicate is one bit, and bf16 and tf32 are B and T.
  int bits = 0;
};

struct Instruction;
// Runs an instruction that touches only registers, for the lanes in a mask.
using Operation = std::function<void(Register* registers, uint32_t mask)>;

struct Instruction {
  enum class Kind : uint8_t {
    Compute,
    Load,
    Store,
    Atomic,
    Copy,
    Branch,
    Call,
    Return,
    Exit,
    Barrier,
    Shuffle,
    Multiply,
    Wait,
    LoadMatrices,
    CopyAsync,
    Cluster,
    MapToBlock,
    Prefetch,
    Trap
  };
  enum class Space : uint8_t { Generic, Global, Shared, Local, Argument };

  bool has(std::string_view modifier) const;

  Kind kind = Kind::Compute;
  std::string text, name;
  std::vector<std::string> modifiers;
  std::vector<Type> types;
  // Constants and symbols have registers too. A vector, or a pair `a|b`, has several.
  std::vector<std::vector<int>> operands;
  int predicate = -1;
  bool negated = false;
  Space space = Space::Generic;
  int64_t offset = 0;  // Of an address, or the bytes that a Copy moves in local memory.
  size_t target = 0;
  Operation operation;
};

// Generic addresses from these on are in shared and in local memory.
inline constexpr uint64_t kSharedWindow = uint64_t{1} << 62, kLocalWindow = uint64_t{1} << 61;
// Dynamic shared memory starts here, after the static kind.
inline constexpr int64_t kDynamicStart = 48 << 10;
// The first registers.
enum Special : uint8_t { kThread, kBlock, kCarry, kSpecials };

struct Module {
  std::string name;
  std::vector<Instruction> code;
  size_t entry = 0;
  int registers = kSpecials;
  std::map<uint64_t, int> constants;
  std::vector<int64_t> argument_bytes;  // Each has 8 bytes of the argument space.
  int64_t shared_bytes = 0, local_bytes = 0, most_threads = 0, cluster = 1;
  int64_t most_dynamic_bytes = 48 << 10;
  bool must_wait = false;  // It may be launched early, so it must wait for what others write.
  std::vector<std::shared_ptr<std::byte>> globals;
};

// These throw for what they do not know.
Module parse_ptx(std::string_view ptx);
Operation operation_for(const Instruction& instruction);

// Throws for a fault.
struct Run {
  unsigned blocks = 1, threads = 1, dynamic_bytes = 0;
  bool is_early = false;  // The kernels since the last one that was not may still be running.
  std::vector<uint64_t> arguments;
};
void run_kernel(const Module& module, const Run& run);

template <typename Visit>
void for_each_lane(uint32_t mask, Visit visit) {
  if (mask == ~0U) {
    for (int lane = 0; lane < kLanes; ++lane) visit(lane);
  } else {
    for (; mask != 0; mask &= mask - 1) visit(__builtin_ctz(mask));
  }
}

// The low bits of a register, extended as the type says.
inline uint64_t extended(uint64_t bits, Type type) {
  const int spare = 64 - type.bits;
  return type.kind == 's' ? static_cast<int64_t>(bits << spare) >> spare : bits << spare >> spare;
}

}  // namespace glow::emulator
