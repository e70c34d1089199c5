#include "tests/emulator/collectives.h"

#include "tests/emulator/memory.h"
#include "torch_glow/ir/error.h"

namespace glow::emulator {

void shuffle(const Instruction& in, Register* r) {
  const Register source = r[in.operands[1][0]];
  const bool up = in.has("up"), across = in.has("bfly");
  ensure(up || across || in.has("idx"), "the emulator does not know it");
  for (int lane = 0; lane < kLanes; ++lane) {
    const int given = static_cast<int>(r[in.operands[2][0]][lane] & 31);
    const int other = up ? lane - given : across ? lane ^ given : given;
    r[in.operands[0][0]][lane] = source[other >= 0 ? other : lane];
    if (in.operands[0].size() > 1) r[in.operands[0][1]][lane] = other >= 0;
  }
}

void multiply(const Instruction& in, Register* r) {
  const Type type = in.types.at(1);
  const int per_word = 32 / type.bits;
  const auto element = [&](int id, int lane, int i) {
    const uint64_t bits = r[id][lane] >> 16 * i;
    return type.kind == 'T'   ? single(bits & ~0x1fffU)
           : type.kind == 'B' ? from_bf16(bits)
                              : from_f16(bits);
  };
  std::array<std::array<float, 16>, 16> a{}, b{};
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < per_word; ++i) {
      const auto depth = [&](int half) { return (4 * half + lane % 4) * per_word + i; };
      for (int n = 0; n < 4; ++n)
        a[lane / 4 + 8 * (n % 2)][depth(n / 2)] = element(in.operands[1][n], lane, i);
      for (int n = 0; n < 2; ++n) b[lane / 4][depth(n)] = element(in.operands[2][n], lane, i);
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int n = 0; n < 4; ++n) {
      float sum = single(r[in.operands[3][n]][lane]);
      for (int k = 0; k < 8 * per_word; ++k)
        sum += a[lane / 4 + 8 * (n / 2)][k] * b[lane % 4 * 2 + n % 2][k];
      r[in.operands[0][n]][lane] = std::bit_cast<uint32_t>(sum);
    }
  }
}

void load_matrices(const Instruction& in, Register* r, const MatrixRows& rows) {
  const bool transposed = in.has("trans");
  for (int matrix = 0; matrix < 4; ++matrix) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto element = [&](int i) -> uint64_t {
        const int row = lane / 4, column = lane % 4 * 2 + i;
        return transposed ? rows[8 * matrix + column][row] : rows[8 * matrix + row][column];
      };
      r[in.operands[0].at(matrix)][lane] = element(0) | element(1) << 16;
    }
  }
}

}  // namespace glow::emulator
