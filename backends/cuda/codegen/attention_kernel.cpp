// A block takes a few queries through all the keys, a chunk at a time, and rescales its sums when a
// chunk raises a row's greatest score. So the scores never reach memory.
#include <algorithm>
#include <bit>

#include "backends/cuda/codegen/kernels.h"
#include "backends/cuda/codegen/primitives.h"

namespace glow::cuda {
namespace {

// Also the keys in a chunk: each thread scores one.
constexpr int64_t kThreads = 128;

}  // namespace

Source attention_kernel(const FusedAttention& attention, const Target& target) {
  const DType dtype = attention.query.instrs.back().dtype, sum = compute_type(dtype);
  // Threads stand in `columns` of the values, and in slices of a chunk's keys.
  const int64_t columns =
      std::clamp<int64_t>(std::bit_ceil<uint64_t>(attention.value_width), kWarp, kThreads);
  const bool is_plenty = attention.batches * attention.queries >= 8 * target.multiprocessors;
  const int64_t rows = is_plenty ? 8 : 4;
  const int64_t lanes = kVectorBytes / size_of(dtype);
  const int64_t across = ceil_div(attention.value_width, columns);
  const int64_t down = ceil_div(attention.queries, rows);

  Source source;
  source.threads = kThreads;
  source.blocks = attention.batches * down * across;
  source.reach(attention.batches * attention.queries + attention.keys + kThreads);
  write_reader(source, target, "query", attention.query, 1);
  write_reader(source, target, "key", attention.key, lanes);
  write_reader(source, target, "value", attention.value, 1);
  if (attention.mask) write_reader(source, target, "mask", *attention.mask, 1);
  write_epilogue(source, target, attention.epilogue, 1);
  source.line("typedef ", type_name(sum), " Sum;");
  source.line("const auto widen = [](", type_name(dtype), " x) { return ",
              converted("x", dtype, sum), "; };");
  source.line("constexpr int THREADS = ", kThreads, ", ROWS = ", rows, ", COLUMNS = ", columns,
              ", LANES = ", lanes, ", DEPTH = ", round_up(attention.key_width, lanes), ';');
  source.line("constexpr bool CAUSAL = ", attention.op.causal, ';');
  source.line("const Sum scale = ", source.constant(Literal::of(attention.op.scale, sum), sum),
              ';');
  source.line("const I queries = ", source.size(attention.queries), ';');
  source.line("const I keys = ", source.size(attention.keys), ';');
  source.line("const I width = ", source.size(attention.value_width), ';');
  source.line("const u32 across = ", source.size(across), ';');
  source.line("const u32 down = ", source.size(down), ';');
  source.line(R"(const Sum lowest = -(Sum)__uint_as_float(0x7f800000u);
const int me = threadIdx.x, slice = me / COLUMNS;
const I batch = block / across / down, first = (I)(block / across % down) * ROWS;
const I column = (I)(block % across) * COLUMNS + me % COLUMNS;
const auto row_at = [&](int r) { return least<I>(first + r, queries - 1); };
__shared__ __align__(16) Sum held[ROWS][DEPTH], scores[ROWS][THREADS];
__shared__ Sum factors[ROWS], totals[ROWS];
for (int i = me; i < ROWS * DEPTH; i += THREADS)
  held[i / DEPTH][i % DEPTH] = widen(query(batch, row_at(i / DEPTH), i % DEPTH).at[0]);
Sum mixed[ROWS] = {}, highest[ROWS / 4], total[ROWS / 4] = {};
UNROLL for (int n = 0; n < ROWS / 4; ++n) highest[n] = lowest;
const I end = CAUSAL ? least<I>(keys, first + ROWS) : keys;
for (I start = 0; start < end; start += THREADS) {
  __syncthreads();
  const I own = least<I>(start + me, end - 1);
  Sum dots[ROWS] = {};
  _Pragma("unroll 8") for (int e = 0; e < DEPTH; e += LANES) {
    const auto k = key(batch, own, e);
    UNROLL for (int r = 0; r < ROWS; ++r) {
      const auto q = *(const Pack<Sum, LANES>*)&held[r][e];
      UNROLL for (int l = 0; l < LANES; ++l) dots[r] = fma(q.at[l], widen(k.at[l]), dots[r]);
    }
  }
  UNROLL for (int r = 0; r < ROWS; ++r) {
    const Sum score = dots[r] * scale)",
              attention.mask ? " + mask(batch, row_at(r), own).at[0]" : "", R"(;
    scores[r][me] = start + me < end && (!CAUSAL || own <= first + r) ? score : lowest;
  }
  __syncthreads();
  UNROLL for (int n = 0; n < ROWS / 4; ++n) {
    const int r = 4 * n + me / 32;
    auto* mine = (Pack<Sum, 4>*)&scores[r][me % 32 * 4];
    auto weights = *mine;
    Sum top = highest[n], added = 0;
    UNROLL for (int l = 0; l < 4; ++l) top = greatest(top, weights.at[l]);
    UNROLL for (int m = 1; m < 32; m *= 2) top = greatest(top, exchange(top, m));
    const Sum base = top == lowest ? 0 : top, factor = exp(highest[n] - base);
    UNROLL for (int l = 0; l < 4; ++l) added += weights.at[l] = exp(weights.at[l] - base);
    UNROLL for (int m = 1; m < 32; m *= 2) added += exchange(added, m);
    *mine = weights;
    highest[n] = top;
    total[n] = total[n] * factor + added;
    if (me % 32 == 0) factors[r] = factor, totals[r] = total[n];
  }
  __syncthreads();
  Sum chunk[ROWS] = {};
  const int count = least<I>(THREADS, end - start);
  _Pragma("unroll 4") for (int j = 4 * slice; j < count; j += 4 * (THREADS / COLUMNS)) {
    Sum v[4];
    UNROLL for (int l = 0; l < 4; ++l)
      v[l] = j + l < count ? widen(value(batch, start + j + l, least<I>(column, width - 1)).at[0]) : 0;
    UNROLL for (int r = 0; r < ROWS; ++r) {
      const auto weights = *(const Pack<Sum, 4>*)&scores[r][j];
      UNROLL for (int l = 0; l < 4; ++l) chunk[r] = fma(weights.at[l], v[l], chunk[r]);
    }
  }
  UNROLL for (int r = 0; r < ROWS; ++r) mixed[r] = fma(mixed[r], factors[r], chunk[r]);
}
__syncthreads();
UNROLL for (int r = 0; r < ROWS; ++r) scores[r][me] = mixed[r];
__syncthreads();
for (int r = slice; r < ROWS && first + r < queries && column < width; r += THREADS / COLUMNS) {
  Sum result = 0;
  UNROLL for (int i = 0; i < THREADS; i += COLUMNS) result += scores[r][i + me % COLUMNS];
  finish(batch * queries + first + r, column, Pack<Sum, 1>{{totals[r] == 0 ? result : result / totals[r]}});
})");
  return source;
}

}  // namespace glow::cuda
