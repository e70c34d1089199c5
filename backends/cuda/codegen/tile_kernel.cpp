// A warp multiplies 16 or 32 rows by 32 columns. It loads its operands from global memory straight
// into the registers that tensor cores read, so the loop has no barrier. Where tiles are too few to
// fill the GPU, a block's warps share the depth of one.
#include <algorithm>

#include "backends/cuda/codegen/kernels.h"

namespace glow::cuda {
namespace {

constexpr int64_t kTileColumns = 32;
// The sums of a tile are padded by one vector a row in shared memory, against bank conflicts.
constexpr int64_t kSumsPitch = kTileColumns + 4;
// Warps that a multiprocessor needs to hide the latency of its loads.
constexpr int64_t kWantedWarps = 8;

struct Tiling {
  int64_t row_groups = 2;  // Of 16 rows, in a warp's tile.
  int64_t row_warps = 1, column_warps = 1, depth_warps = 1;

  int64_t rows() const { return 16 * row_groups; }
  int64_t warps() const { return row_warps * column_warps * depth_warps; }
};

Tiling choose_tiling(const Extents& extents, int64_t steps, int64_t most_warps,
                     int multiprocessors) {
  Tiling tiling;
  const auto tiles = [&] {
    return extents.batches * ceil_div(extents.rows, tiling.rows()) *
           ceil_div(extents.columns, kTileColumns);
  };
  if (extents.rows <= 16 || tiles() < multiprocessors) tiling.row_groups = 1;
  most_warps = most_warps * 2 / tiling.row_groups;
  while (tiling.warps() < most_warps && 2 * tiling.depth_warps <= steps &&
         tiles() * tiling.depth_warps < kWantedWarps * multiprocessors) {
    tiling.depth_warps *= 2;
  }
  // Neighbouring tiles find each other's operands in the first-level cache.
  const auto has_room = [&] {
    return tiling.warps() < std::min<int64_t>(most_warps, 8) &&
           tiles() >= 2 * tiling.row_warps * tiling.column_warps * multiprocessors;
  };
  if (has_room() && extents.columns > kTileColumns) tiling.column_warps = 2;
  while (has_room() && extents.rows > tiling.row_warps * tiling.rows()) tiling.row_warps *= 2;
  return tiling;
}

// Thread (g, t) of a warp holds the sums of rows g and g + 8 and of columns 2t and 2t + 1 of each
// 16 by 8 part. It loads 16 bytes of row g of each operand. The instruction wants the depths in
// another order than that gives, but in the same one for both operands, and the sum does not mind.
void write_tensor_step(Source& source, DType dtype) {
  const char* shape = dtype == DType::F32   ? "m16n8k8.row.col.f32.tf32.tf32.f32"
                      : dtype == DType::F16 ? "m16n8k16.row.col.f32.f16.f16.f32"
                                            : "m16n8k16.row.col.f32.bf16.bf16.f32";
  source.line(R"(const auto words = [](auto elements) {
  auto out = bitcast<Pack<u32, 4>>(elements);)");
  if (dtype == DType::F32) {
    source.line(R"(  UNROLL for (int i = 0; i < 4; ++i)
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(out.at[i]) : "f"(elements.at[i]));)");
  }
  source.line(R"(  return out;
};
const I depth = step * (4 * LANES) + t * LANES;
Pack<u32, 4> a[GROUPS][2], b[4];
UNROLL for (int i = 0; i < GROUPS; ++i) UNROLL for (int h = 0; h < 2; ++h)
  a[i][h] = words(left(batch, row_at(16 * i + 8 * h + g), depth));
UNROLL for (int j = 0; j < 4; ++j) b[j] = words(right(batch, column_at(8 * j + g), depth));
UNROLL for (int w = 0; w < 4; w += 2) UNROLL for (int i = 0; i < GROUPS; ++i) UNROLL for (int j = 0; j < 4; ++j)
  asm volatile("mma.sync.aligned.)",
              shape, R"( {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[i][j][0]), "+f"(c[i][j][1]), "+f"(c[i][j][2]), "+f"(c[i][j][3])
      : "r"(a[i][0].at[w]), "r"(a[i][1].at[w]), "r"(a[i][0].at[w + 1]), "r"(a[i][1].at[w + 1]),
        "r"(b[j].at[w]), "r"(b[j].at[w + 1]));)");
}

// The same sums with plain multiply-adds, for which a thread loads its own rows and columns.
void write_exact_step(Source& source) {
  source.line(R"(const I depth = step * LANES;
Pack<Sum, LANES> a[GROUPS][2], b[4][2];
UNROLL for (int i = 0; i < GROUPS; ++i) UNROLL for (int h = 0; h < 2; ++h)
  a[i][h] = left(batch, row_at(16 * i + 8 * h + g), depth);
UNROLL for (int j = 0; j < 4; ++j) UNROLL for (int h = 0; h < 2; ++h)
  b[j][h] = right(batch, column_at(8 * j + 2 * t + h), depth);
UNROLL for (int l = 0; l < LANES; ++l) UNROLL for (int i = 0; i < GROUPS; ++i)
  UNROLL for (int j = 0; j < 4; ++j) UNROLL for (int k = 0; k < 4; ++k)
    c[i][j][k] = fma(a[i][k / 2].at[l], b[j][k % 2].at[l], c[i][j][k]);)");
}

}  // namespace

Source tile_kernel(const TiledProduct& product, const Target& target) {
  const Extents& extents = product.extents;
  const DType dtype = product.left.instrs.back().dtype, sum = compute_type(dtype);
  const bool on_tensor_cores = is_half(dtype) || (dtype == DType::F32 && product.tf32);
  const int64_t lanes = kVectorBytes / size_of(dtype);
  const int64_t steps = ceil_div(extents.depth, on_tensor_cores ? 4 * lanes : lanes);
  // Static shared memory has 48 KB.
  const Tiling tiling =
      choose_tiling(extents, steps, sum == DType::F64 ? 4 : 8, target.multiprocessors);
  const int64_t block_rows = tiling.row_warps * tiling.rows();
  const int64_t block_columns = tiling.column_warps * kTileColumns;
  const int64_t across = ceil_div(extents.columns, block_columns);
  const int64_t down = ceil_div(extents.rows, block_rows);
  const int64_t width = extents.columns % 4 == 0 && sum == DType::F32 ? 4 : 1;

  Source source;
  source.threads = kWarp * tiling.warps();
  source.blocks = extents.batches * down * across;
  source.reach(std::max(extents.rows, extents.columns) * extents.batches + block_rows);
  write_reader(source, target, "left", product.left, lanes);
  write_reader(source, target, "right", product.right, lanes);
  write_epilogue(source, target, product.epilogue, width);
  source.line("typedef ", type_name(sum), " Sum;");
  source.line("constexpr int LANES = ", lanes, ", GROUPS = ", tiling.row_groups,
              ", DOWN = ", tiling.row_warps, ", ACROSS = ", tiling.column_warps,
              ", DEEP = ", tiling.depth_warps, ", WIDTH = ", width, ", PITCH = ", kSumsPitch, ';');
  source.line("const I rows = ", source.size(extents.rows), ';');
  source.line("const I columns = ", source.size(extents.columns), ';');
  source.line("const I steps = ", source.size(steps), ';');
  source.line("const u32 across = ", source.size(across), ';');
  source.line("const u32 down = ", source.size(down), ';');
  source.line(R"(const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
const int tile = warp / DEEP, share = warp % DEEP;
const I batch = block / across / down;
const I first_row = ((I)(block / across % down) * DOWN + tile / ACROSS) * (16 * GROUPS);
const I first_column = ((I)(block % across) * ACROSS + tile % ACROSS) * 32;
const auto row_at = [&](int i) { return least<I>(first_row + i, rows - 1); };
const auto column_at = [&](int j) { return least<I>(first_column + j, columns - 1); };
Sum c[GROUPS][4][4] = {};)");
  source.line("_Pragma(\"unroll 2\") for (I step = share; step < steps; step += DEEP) {");
  if (on_tensor_cores) {
    write_tensor_step(source, dtype);
  } else {
    write_exact_step(source);
  }
  source.line(R"(}
__shared__ __align__(16) Sum sums[DOWN * ACROSS * DEEP][16 * GROUPS][PITCH];
UNROLL for (int i = 0; i < GROUPS; ++i) UNROLL for (int j = 0; j < 4; ++j) UNROLL for (int h = 0; h < 2; ++h)
  *(Pack<Sum, 2>*)&sums[warp][16 * i + 8 * h + g][8 * j + 2 * t] = {{c[i][j][2 * h], c[i][j][2 * h + 1]}};
__syncthreads();
for (int place = threadIdx.x % (32 * DEEP) * WIDTH; place < 16 * GROUPS * 32; place += 32 * DEEP * WIDTH) {
  const int i = place / 32, j = place % 32;
  const I row = first_row + i, column = first_column + j;
  if (row >= rows || column >= columns) continue;
  auto total = *(const Pack<Sum, WIDTH>*)&sums[tile * DEEP][i][j];
  UNROLL for (int other = 1; other < DEEP; ++other) {
    const auto part = *(const Pack<Sum, WIDTH>*)&sums[tile * DEEP + other][i][j];
    UNROLL for (int l = 0; l < WIDTH; ++l) total.at[l] += part.at[l];
  })");
  source.line(product.batches_in_columns ? "  finish(row, batch * columns + column, total);\n}"
                                         : "  finish(batch * rows + row, column, total);\n}");
  return source;
}

}  // namespace glow::cuda
