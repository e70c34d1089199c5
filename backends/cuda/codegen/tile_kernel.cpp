// A block copies its operands through a ring of stages in shared memory, and its warps multiply
// them from there. Where tiles are too few to fill the GPU, several warps, and the blocks of a
// cluster, share the depth of one.
#include <algorithm>

#include "backends/cuda/codegen/kernels.h"
#include "backends/cuda/codegen/prelude.h"

namespace glow::cuda {
namespace {

// What the epilogue reads for so many vectors a thread is loaded before the sums are there.
constexpr int64_t kMostPreparedPasses = 4;

constexpr const char* kPlaces = R"(
constexpr int THREADS = 32 * (ROWS / WARP_ROWS) * (COLUMNS / WARP_COLUMNS) * DEEP;
constexpr int LANES = 16 / sizeof(T), STEP = 2 * LANES, PITCH = DEPTH + LANES;
constexpr int RIGHT_PITCH = BY_DEPTH ? WIDE : PITCH, DOWN = WARP_ROWS / 16, ACROSS = WARP_COLUMNS / 8;
const u32 me = threadIdx.x, lane = me % 32, g = lane / 4, t = lane % 4, share = me / 32 % DEEP;
const u32 warp_row = me / 32 / DEEP % (ROWS / WARP_ROWS) * WARP_ROWS;
const u32 warp_column = me / 32 / DEEP / (ROWS / WARP_ROWS) * WARP_COLUMNS;
const u32 rank = block % CLUSTER, tile = block / CLUSTER;
const I batch = tile / across / down;
const I first_row = (I)(tile / across % down) * ROWS, first_column = (I)(tile % across) * COLUMNS;
const I first_stage = (U)stages * rank / CLUSTER, count = (U)stages * (rank + 1) / CLUSTER - first_stage;
T* const ring = (T*)dynamic_shared;
const auto each_vector = [&](auto lines, auto length, auto visit) {
  constexpr u32 in_line = length.value / LANES, all = lines.value * in_line;
  UNROLL for (u32 first = 0; first < all; first += THREADS) {
    if (first + THREADS <= all || first + me < all) visit((first + me) / in_line, (first + me) % in_line * LANES);
  }
};
const auto each_right = [&](I stage, auto use) {
  const I depth = (first_stage + stage) * DEPTH;
  each_vector(Int<BY_DEPTH ? DEPTH : COLUMNS>(), Int<BY_DEPTH ? COLUMNS : DEPTH>(), [&](int i, int j) {
    use(i * RIGHT_PITCH + j, [&](auto visit) {
      if constexpr (BY_DEPTH) right(batch, depth + i, first_column + j, visit);
      else right(batch, least<I>(first_column + i, columns - 1), depth + j, visit);
    });
  });
};
const auto copy_right = [&](I stage, int slot) {
  each_right(stage, [&](int place, auto read) {
    copy_vector<right_in_vectors, false>(ring + slot * STAGE + ROWS * PITCH + place, read);
  });
};
const auto copy_left = [&](I stage, int slot) {
  each_vector(Int<ROWS>(), Int<DEPTH>(), [&](int i, int j) {
    copy_vector<left_in_vectors, REREAD>(ring + slot * STAGE + i * PITCH + j, [&](auto visit) {
      left(batch, least<I>(first_row + i, rows - 1), (first_stage + stage) * DEPTH + j, visit);
    });
  });
};
constexpr int VECTORS = ROWS * COLUMNS / WIDTH / CLUSTER;
const auto row_of = [&](int pass) { return (rank * VECTORS + pass * THREADS + me) * WIDTH / COLUMNS; };
const auto column_of = [&](int pass) { return (rank * VECTORS + pass * THREADS + me) * WIDTH % COLUMNS; };
const auto prepare = [&](int pass) {
  const I row = least<I>(first_row + row_of(pass), rows - 1);
  const I column = least<I>(first_column + column_of(pass), columns - WIDTH);
  return IN_COLUMNS ? finish(row, batch * columns + column) : finish(batch * rows + row, column);
};)";

// Weights are on their way while the kernel before this one still runs.
constexpr const char* kFirstStages = R"(
if constexpr (EARLY) {
  _Pragma("unroll 1") for (int stage = 0; stage < RING && stage < count; ++stage) copy_right(stage, stage);
  if (right_in_vectors && first_row == 0) {
    _Pragma("unroll 1") for (int stage = RING; stage < 4 * RING && stage < count; ++stage)
      each_right(stage, [](int, auto read) { read([](const T* from, bool is_there, int) { if (is_there) prefetch(from); }); });
  }
}
wait_for_earlier_kernels();
_Pragma("unroll 1") for (int stage = 0; stage < RING; ++stage) {
  if (stage < count) {
    copy_left(stage, stage);
    if constexpr (!EARLY) copy_right(stage, stage);
  }
  commit_copies();
})";

// Thread (g, t) of a warp holds the sums of rows g and g + 8 and of columns 2t and 2t + 1 of each
// 16 by 8 part.
constexpr const char* kLoop = R"(
Sum c[DOWN][ACROSS][4] = {}, small[DOWN][ACROSS][4] = {};
int slot = 0, last_slot = 0;
_Pragma("unroll 1") for (I stage = 0; stage < count; ++stage) {
  wait_for_copies<(RING > 1 ? RING - 2 : 0)>();
  __syncthreads();
  if (stage > 0) {
    if (stage - 1 + RING < count) {
      copy_left(stage - 1 + RING, last_slot);
      copy_right(stage - 1 + RING, last_slot);
    }
    commit_copies();
  }
  const T* const lefts = ring + slot * STAGE + warp_row * PITCH + share * STEP;
  const T* const rights = ring + slot * STAGE + ROWS * PITCH +
      (BY_DEPTH ? share * STEP * RIGHT_PITCH + warp_column : warp_column * PITCH + share * STEP);
  const auto right_at = [&](int j, int k) { return rights + (BY_DEPTH ? k * RIGHT_PITCH + j : j * PITCH + k); };
  last_slot = slot;
  slot = slot + 1 == RING ? 0 : slot + 1;)";

constexpr const char* kPlainStep = R"(
  _Pragma("unroll 1") for (int k = 0; k < DEPTH; k += DEEP * STEP) UNROLL for (int half = k; half < k + STEP; half += LANES) {
    Pack<T, LANES> a[DOWN][2], b[ACROSS][2];
    UNROLL for (int h = 0; h < 2; ++h) {
      UNROLL for (int i = 0; i < DOWN; ++i) a[i][h] = *(const Pack<T, LANES>*)(lefts + (16 * i + 8 * h + g) * PITCH + half);
      UNROLL for (int j = 0; j < ACROSS; ++j) {
        if constexpr (!BY_DEPTH) b[j][h] = *(const Pack<T, LANES>*)right_at(8 * j + 2 * t + h, half);
        else UNROLL for (int l = 0; l < LANES; ++l) b[j][h].at[l] = ((const Pack<T, 2>*)right_at(8 * j + 2 * t, half + l))->at[h];
      }
    }
    UNROLL for (int l = 0; l < LANES; ++l) UNROLL for (int i = 0; i < DOWN; ++i)
      UNROLL for (int j = 0; j < ACROSS; ++j) UNROLL for (int n = 0; n < 4; ++n)
        c[i][j][n] = fma(a[i][n / 2].at[l], b[j][n % 2].at[l], c[i][j][n]);
  })";

constexpr const char* kFragments = R"(
  UNROLL for (int k = 0; k < DEPTH; k += DEEP * STEP) {
    u32 a[DOWN][4], b[2 * ACROSS];
    UNROLL for (int i = 0; i < DOWN; ++i) load_matrices<false>(a[i], lefts + (16 * i + lane % 16) * PITCH + k + lane / 16 * LANES);
    UNROLL for (int j = 0; j < ACROSS; j += 2) {
      if constexpr (!BY_DEPTH) load_matrices<false>(b + 2 * j, right_at(8 * j + lane / 16 * 8 + lane % 8, k + lane / 8 % 2 * LANES));
      else if constexpr (sizeof(T) == 2) load_matrices<true>(b + 2 * j, right_at(8 * j + lane / 16 * 8, k + lane % 16));
      else UNROLL for (int n = 0; n < 4; ++n) b[2 * j + n] = *(const u32*)right_at(8 * (j + n / 2) + g, k + t + n % 2 * 4);
    }
    UNROLL for (int i = 0; i < DOWN; ++i) UNROLL for (int j = 0; j < ACROSS; ++j))";

// Each block of a cluster adds up, and finishes, its share of the tile.
constexpr const char* kJoin = R"(}
Sum* const sums = (Sum*)dynamic_shared;
__syncthreads();
UNROLL for (int i = 0; i < DOWN; ++i) UNROLL for (int j = 0; j < ACROSS; ++j) UNROLL for (int h = 0; h < 2; ++h) {
  Pack<Sum, 2> pair;
  UNROLL for (int l = 0; l < 2; ++l)
    pair.at[l] = SPLIT ? joined(c[i][j][2 * h + l], small[i][j][2 * h + l]) : c[i][j][2 * h + l];
  *(Pack<Sum, 2>*)(sums + (share * ROWS + warp_row + 16 * i + 8 * h + g) * WIDE + warp_column + 8 * j + 2 * t) = pair;
}
if constexpr (CLUSTER > 1) meet_cluster<true>();
else __syncthreads();
const auto complete = [&](int pass, const auto& store) {
  const int i = row_of(pass), j = column_of(pass);
  if (pass * THREADS + me >= VECTORS || first_row + i >= rows || first_column + j >= columns) return;
  Pack<Sum, WIDTH> total;
  UNROLL for (int n = 0; n < CLUSTER * DEEP; ++n) {
    const Sum* place = sums + (n % DEEP * ROWS + i) * WIDE + j;
    if constexpr (CLUSTER > 1) place = in_block(place, n / DEEP);
    const auto part = *(const Pack<Sum, WIDTH>*)place;
    UNROLL for (int l = 0; l < WIDTH; ++l) total.at[l] = n == 0 ? part.at[l] : total.at[l] + part.at[l];
  }
  store(total);
};)";

}  // namespace

Source tile_kernel(const TiledProduct& product, const Target& target) {
  const ProductForm& form = product.form;
  const Extents& extents = form.extents;
  const Tiling& tiling = product.tiling;
  const DType sum = compute_type(form.dtype);
  const int64_t lanes = kVectorBytes / size_of(form.dtype);
  const int64_t width = extents.columns % 4 == 0 && sum == DType::F32 ? 4 : 1;

  Source source;
  source.threads = kWarp * tiling.warps();
  source.blocks = tiling.blocks(extents);
  source.cluster = tiling.cluster;
  source.dynamic_bytes = tiling.shared_bytes(form);
  source.waits_itself = true;
  source.reach(std::max(extents.rows, extents.columns) * extents.batches + 2 * tiling.rows);
  source.reach(extents.depth + tiling.stage_depth);
  write_locator(source, target, "left", product.left, lanes);
  write_locator(source, target, "right", product.right, lanes);
  write_epilogue(source, target, product.epilogue, width);
  source.line("typedef ", type_name(form.dtype), " T;\ntypedef ", type_name(sum), " Sum;");
  source.line("constexpr int ROWS = ", tiling.rows, ", COLUMNS = ", tiling.columns,
              ", WARP_ROWS = ", tiling.warp_rows, ", WARP_COLUMNS = ", tiling.warp_columns,
              ", DEEP = ", tiling.depth_warps, ", CLUSTER = ", tiling.cluster,
              ", DEPTH = ", tiling.stage_depth, ", RING = ", tiling.ring,
              ", STAGE = ", tiling.stage_size(form), ", WIDE = ", tiling.columns + kColumnPadding,
              ", WIDTH = ", width, ';');
  source.line("constexpr bool BY_DEPTH = ", form.right_by_depth,
              ", SPLIT = ", form.arithmetic == Arithmetic::Split,
              ", EARLY = ", product.right_is_given, ", REREAD = ", product.rereads_left,
              ", IN_COLUMNS = ", product.batches_in_columns, ';');
  source.line("const I rows = ", source.size(extents.rows), ';');
  source.line("const I columns = ", source.size(extents.columns), ';');
  source.line("const I stages = ", source.size(ceil_div(extents.depth, tiling.stage_depth)), ';');
  source.line("const u32 across = ", source.size(ceil_div(extents.columns, tiling.columns)), ';');
  source.line("const u32 down = ", source.size(ceil_div(extents.rows, tiling.rows)), ';');
  source.line(kPlaces, kFirstStages);

  const int64_t passes =
      ceil_div(tiling.rows * tiling.columns / width / tiling.cluster, source.threads);
  const int64_t prepared = passes <= kMostPreparedPasses ? passes : 0;
  for (int64_t pass = 0; pass < prepared; ++pass)
    source.line("const auto store", pass, " = prepare(", pass, ");");
  source.line(kLoop);
  if (form.arithmetic == Arithmetic::Plain) {
    source.line(kPlainStep);
  } else if (form.arithmetic == Arithmetic::Split) {
    source.line(kFragments, " multiply_split<true>(c[i][j], small[i][j], a[i], b + 2 * j);\n  }");
  } else {
    source.line(kFragments, ' ', tensor_product(form.dtype), "(c[i][j], a[i], b + 2 * j);\n  }");
  }
  source.line(kJoin);
  for (int64_t pass = 0; pass < prepared; ++pass)
    source.line("complete(", pass, ", store", pass, ");");
  if (prepared == 0) {
    source.line("_Pragma(\"unroll 2\") for (int pass = 0; pass < ", passes,
                "; ++pass) complete(pass, prepare(pass));");
  }
  // A block's shared memory has to last until the others have read it.
  if (tiling.cluster > 1) source.line("meet_cluster<false>();");
  return source;
}

}  // namespace glow::cuda
