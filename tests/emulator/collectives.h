// The instructions that all lanes of a warp take part in, with the fragments of the PTX manual.
#pragma once

#include <bit>

#include "tests/emulator/ptx.h"

namespace glow::emulator {

inline float single(uint64_t bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits)); }

void shuffle(const Instruction& in, Register* r);
// mma.m16n8k8 on TF32 and mma.m16n8k16 on half types.
void multiply(const Instruction& in, Register* r);
// ldmatrix.x4, given the row that each lane points at.
using MatrixRows = std::array<std::array<uint16_t, 8>, kLanes>;
void load_matrices(const Instruction& in, Register* r, const MatrixRows& rows);

}  // namespace glow::emulator
