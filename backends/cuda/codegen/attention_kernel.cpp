// A warp takes 16 queries through its share of the keys, 16 at a time, and rescales its sums when
// they raise a row's greatest score. So the scores never reach memory. Floats, the weights among
// them, are split over tensor cores.
#include <algorithm>

#include "backends/cuda/codegen/kernels.h"
#include "backends/cuda/codegen/prelude.h"
#include "backends/cuda/codegen/primitives.h"

namespace glow::cuda {
namespace {

constexpr int64_t kMostKeyWarps = 8, kLeastWarps = 4;
// Warps that a multiprocessor needs to hide the latency of its loads.
constexpr int64_t kWantedWarps = 8;

// Thread (g, t) of a warp holds rows g and g + 8. It loads whole vectors, which gives the depths,
// the keys and the values' columns in other orders than the instruction names. A sum does not mind
// as long as both operands agree, and the columns are put right when they are stored.
constexpr const char* kLoop = R"(
const float lowest = -__uint_as_float(0x7f800000u);
const u32 warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, share = warp % SHARES;
const I batch = block / across / down, first_column = (I)(block % across) * (8 * SPAN);
const I first = ((I)(block / across % down) * GROUPS + warp / SHARES) * 16;
const auto row_at = [&](int h) { return least<I>(first + 8 * h + g, queries - 1); };
float mixed[SPAN][4] = {}, highest[2] = {lowest, lowest}, total[2] = {};
const I end = CAUSAL ? least<I>(keys, first + 16) : keys;
_Pragma("unroll 1") for (I start = 16 * share; start < end; start += 16 * SHARES) {
  const auto key_at = [&](int j, int e) { return start + 8 * j + 2 * t + e; };
  Pack<T, SPAN> v[2][2];
  Pack<float, 2> bias[2][2];
  UNROLL for (int j = 0; j < 2; ++j) UNROLL for (int e = 0; e < 2; ++e) {
    v[j][e] = value(batch, least<I>(key_at(j, e), keys - 1), first_column + g * SPAN);
    bias[j][e] = mask(batch, row_at(e), key_at(j, 0));
  }
  float scores[2][4] = {}, small[2][4] = {};
  _Pragma("unroll 4") for (int step = 0; step < STEPS; ++step) {
    Pack<u32, 4> q[2], k[2];
    UNROLL for (int h = 0; h < 2; ++h) {
      q[h] = bitcast<Pack<u32, 4>>(query(batch, row_at(h), (4 * step + t) * LANES));
      k[h] = bitcast<Pack<u32, 4>>(key(batch, least<I>(start + 8 * h + g, keys - 1), (4 * step + t) * LANES));
    }
    UNROLL for (int w = 0; w < 4; w += 2) UNROLL for (int j = 0; j < 2; ++j) {
      const u32 a[] = {q[0].at[w], q[1].at[w], q[0].at[w + 1], q[1].at[w + 1]};
      if constexpr (SPLIT) multiply_split<true>(scores[j], small[j], a, k[j].at + w);
      else multiply(scores[j], a, k[j].at + w);
    }
  }
  float factor[2];
  u32 weights[2][4];
  UNROLL for (int h = 0; h < 2; ++h) {
    float top = highest[h];
    UNROLL for (int j = 0; j < 2; ++j) UNROLL for (int e = 0; e < 2; ++e) {
      float& score = scores[j][2 * h + e];
      const bool counts = key_at(j, e) < keys && (!CAUSAL || key_at(j, e) <= first + 8 * h + g);
      score = counts ? joined(score, small[j][2 * h + e]) * scale + bias[j][h].at[e] : lowest;
      top = greatest(top, score);
    }
    UNROLL for (int m = 1; m < 4; m *= 2) top = greatest(top, exchange(top, m));
    const float base = top == lowest ? 0 : top;
    factor[h] = expf(highest[h] - base);
    highest[h] = top;
    total[h] *= factor[h];
    UNROLL for (int j = 0; j < 2; ++j) UNROLL for (int e = 0; e < 2; ++e) {
      const float weight = expf(scores[j][2 * h + e] - base);
      total[h] += weight;
      weights[j][2 * e + h] = __float_as_uint(weight);
    }
  }
  UNROLL for (int n = 0; n < SPAN; ++n) {
    float large[4] = {}, rest[4] = {};
    UNROLL for (int j = 0; j < 2; ++j) {
      const u32 b[] = {key_at(j, 0) < keys ? word(v[j][0].at[n]) : 0, key_at(j, 1) < keys ? word(v[j][1].at[n]) : 0};
      multiply_split<SPLIT>(large, rest, weights[j], b);
    }
    UNROLL for (int i = 0; i < 4; ++i) mixed[n][i] = fmaf(mixed[n][i], factor[i / 2], joined(large[i], rest[i]));
  }
})";

constexpr const char* kJoin = R"(
__shared__ __align__(16) float sums[GROUPS * SHARES][16][8 * SPAN + 4];
__shared__ Pack<float, 2> scales[GROUPS * SHARES][16];
UNROLL for (int h = 0; h < 2; ++h) {
  UNROLL for (int m = 1; m < 4; m *= 2) total[h] += exchange(total[h], m);
  if (t == 0) scales[warp][8 * h + g] = {{highest[h], total[h]}};
  UNROLL for (int e = 0; e < 2; ++e) {
    Pack<float, SPAN> part;
    UNROLL for (int n = 0; n < SPAN; ++n) part.at[n] = mixed[n][2 * h + e];
    *(Pack<float, SPAN>*)&sums[warp][8 * h + g][(2 * t + e) * SPAN] = part;
  }
}
__syncthreads();
for (u32 place = threadIdx.x % (32 * SHARES) * WIDTH; place < 128 * SPAN; place += 32 * SHARES * WIDTH) {
  const int i = place / (8 * SPAN), j = place % (8 * SPAN), leader = warp - share;
  if (first + i >= queries || first_column + j >= width) continue;
  const auto store = finish(batch * queries + first + i, first_column + j);
  float top = lowest, all = 0;
  UNROLL for (int n = 0; n < SHARES; ++n) top = greatest(top, scales[leader + n][i].at[0]);
  Pack<float, WIDTH> result = {};
  UNROLL for (int n = 0; n < SHARES; ++n) {
    const auto own = scales[leader + n][i];
    const float factor = expf(own.at[0] - (top == lowest ? 0 : top));
    const auto part = *(const Pack<float, WIDTH>*)&sums[leader + n][i][j];
    all = fmaf(own.at[1], factor, all);
    UNROLL for (int l = 0; l < WIDTH; ++l) result.at[l] = fmaf(part.at[l], factor, result.at[l]);
  }
  UNROLL for (int l = 0; l < WIDTH; ++l) result.at[l] /= all == 0 ? 1 : all;
  store(result);
})";

}  // namespace

Source attention_kernel(const FusedAttention& attention, const Target& target) {
  const DType dtype = attention.query.instrs.back().dtype;
  const int64_t lanes = kVectorBytes / size_of(dtype);
  // A thread loads so many of the values' columns, and a block takes eight times as many.
  const int64_t span = attention.value_width > 32 ? 8 : 4;
  const int64_t across = ceil_div(attention.value_width, 8 * span);
  const int64_t tiles = ceil_div(attention.queries, 16);
  int64_t shares = 1, groups = 1;
  while (shares < kMostKeyWarps && 16 * shares < attention.keys &&
         attention.batches * tiles * across * shares < kWantedWarps * target.multiprocessors) {
    shares *= 2;
  }
  while (groups * shares < kLeastWarps && groups < tiles) groups *= 2;
  const int64_t down = ceil_div(tiles, groups), width = attention.value_width % 4 == 0 ? 4 : 1;

  Source source;
  source.threads = kWarp * groups * shares;
  source.blocks = attention.batches * down * across;
  source.shared_bytes = groups * shares * 16 * (8 * span + 6) * 4;
  source.reach(attention.batches * attention.queries + attention.keys + source.threads);
  write_reader(source, target, "query", attention.query, lanes);
  write_reader(source, target, "key", attention.key, lanes);
  write_reader(source, target, "value", attention.value, span);
  if (attention.mask) {
    write_reader(source, target, "mask", *attention.mask, 2);
  } else {
    source.line("const auto mask = [](I, I, I) { return Pack<float, 2>{}; };");
  }
  write_epilogue(source, target, attention.epilogue, width);
  source.line("typedef ", type_name(dtype), " T;");
  source.line("const auto multiply = [](auto... given) { ", tensor_product(dtype),
              "(given...); };");
  source.line("const auto word = [](T x) { return __float_as_uint(",
              converted("x", dtype, DType::F32), "); };");
  source.line("constexpr int GROUPS = ", groups, ", SHARES = ", shares, ", SPAN = ", span,
              ", LANES = ", lanes, ", STEPS = ", ceil_div(attention.key_width, 4 * lanes),
              ", WIDTH = ", width, ';');
  source.line("constexpr bool CAUSAL = ", attention.op.causal, ", SPLIT = ", !is_half(dtype), ';');
  source.line("const float scale = ",
              source.constant(Literal::of(attention.op.scale, DType::F32), DType::F32), ';');
  source.line("const I queries = ", source.size(attention.queries), ';');
  source.line("const I keys = ", source.size(attention.keys), ';');
  source.line("const I width = ", source.size(attention.value_width), ';');
  source.line("const u32 across = ", source.size(across), ';');
  source.line("const u32 down = ", source.size(down), ';');
  source.line(kLoop, kJoin);
  return source;
}

}  // namespace glow::cuda
