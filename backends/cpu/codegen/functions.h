// The kinds of function that are generated: what each is made from, and what it is called with.
//
// No function has code for a partial vector. Where a vector loop does not come out even, its last
// step starts early and computes some points again, so no loop may be shorter than its vectors.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "backends/cpu/jit.h"
#include "torch_glow/kernels/body.h"

namespace glow::cpu {

// A body whose numbers may be parameters.
struct BodySpec {
  Body body;
  // Whether every index fits 32 bits.
  bool narrow = true;
};

// What a body's slots and parameters stand for in one call.
struct Bindings {
  std::byte* const* slots = nullptr;
  const int64_t* parameters = nullptr;
};

// ---- A body in its own loops.

struct LoopSpec {
  BodySpec body;
  // The last inner loop, or else the last outer loop, takes `width` points at a time.
  bool inner_vectors = false;
  int width = 1;
  // The last outer loop but one takes this many points at a time, inside each step of the last.
  int rows = 1;
  bool sums_in_double = false;
  // Whether values that several inner loops need are kept in scratch memory.
  bool keeps_rows = false;
  // Whether each row fetches the next one while it is still being worked on.
  bool prefetches = false;
  // Whether a point's stores may replace what it loads.
  bool in_place = false;
  // The slots of matrices that one inner loop reads once, along their rows or down a few of them.
  // They are prefetched in the order of their addresses.
  Shape streams;
  // Whether the last outer loop is run whole, so that a call's steps are those of the others.
  bool whole_rows = false;
};

struct LoopArguments {
  Bindings bindings;
  // Steps of the outer loops, in row-major order; at least one.
  int64_t begin = 0, end = 0;
  std::byte* scratch = nullptr;
};

Function<LoopArguments> loop_function(Jit& jit, const LoopSpec& spec);
// The scratch memory that each step of the inner loops needs.
int64_t kept_bytes_per_step(const LoopSpec& spec);

// ---- An epilogue over a rectangle of sums.

struct RectangleSpec {
  BodySpec body;
  // Descending. Each takes as many whole vectors of a row as are left, and the last finishes it.
  std::vector<int> widths;
};

struct RectangleArguments {
  Bindings bindings;
  int64_t row = 0, rows = 0, column = 0, columns = 0;
  const std::byte* sums = nullptr;
  int64_t sums_stride = 0;  // Like every stride below, in bytes.
};

Function<RectangleArguments> rectangle_function(Jit& jit, const RectangleSpec& spec);

// ---- Register tiles: a few rows of A times panels of B, summed over a list of blocks.

// As a tile's weights, I32 stands for words of four I8 codes. A then has words of U8 codes, and
// depths count words and are whole runs.
constexpr DType sum_type(DType weights) {
  return weights == DType::I32 ? weights : widened_type(weights);
}

// How a float tile reads its operands.
struct TileForm {
  // These take steps of their own along the depth.
  bool strided_a = false;    // Its rows then lie side by side, and only the first has an address.
  bool strided_b = false;    // Its tile then prefetches nothing.
  bool bf16_pairs = false;   // Each F32 element of both stands for two BF16 ones.
  bool split_pairs = false;  // B then has the second of each pair half a step after the first.
};

struct TileSpec {
  DType weights = DType::F32;  // B's; A and the sums are of its `sum_type`.
  int rows = 1, panels = 1;
  // Takes the sums from the registers. Without one they are stored.
  std::optional<BodySpec> epilogue;
  TileForm form;
  int quarters = 0;  // If not 0, so many quarters of a single panel are multiplied: up to three.
};

struct TileArguments {
  // Block t of row r is `depth` elements at a[t * a_stride / 8 + r] + a_offset.
  const std::byte* const* a = nullptr;
  int64_t a_stride = 0, a_offset = 0;
  int64_t blocks = 1, depth = 0;  // Both at least 1.
  // Each panel holds the blocks' rows one after another. `tiles` tiles are made, side by side.
  const std::byte* b = nullptr;
  int64_t panel_stride = 0, tiles = 1;
  std::byte* sums = nullptr;
  int64_t sums_stride = 0;
  int64_t resume = 0;  // If not 0, what is stored is added to the sums.
  // From this far after each panel, `prefetch_step` bytes are fetched for every two of its rows.
  int64_t prefetch_offset = 0, prefetch_step = 0;
  Bindings bindings;
  int64_t row = 0, column = 0;
  // For words: a run's address, divided by its size, plus this is the address of its bound.
  int64_t bounds = 0;
  int64_t a_step = 0, b_step = 0;  // For operands that are strided.
  int64_t odd = 0;  // 1 if the last of each row's BF16 pairs has only its first number.
  // So many tiles are made one below another. Each prefetches this far after the one before.
  int64_t row_tiles = 1, prefetch_stride = 0;
};

// The most that `prefetch_step` can be without skipping lines.
constexpr int64_t most_prefetch_step(int64_t panel_row_bytes) {
  return std::max<int64_t>(64, panel_row_bytes);
}

Function<TileArguments> tile_function(Jit& jit, const TileSpec& spec);

// Copies columns, whose elements lie side by side, into a panel.
struct PanelArguments {
  const std::byte* source = nullptr;
  int64_t column_stride = 0;
  int64_t columns = 0;  // The last is repeated if they do not fill the panel.
  int64_t depth = 0;
  std::byte* panel = nullptr;
};

inline int64_t least_transposed_depth(DType dtype) { return 16 / size_of(dtype); }
// With `squares`, it takes a vector of each column at a time, and the depth is at least that.
Function<PanelArguments> panel_function(Jit& jit, DType dtype, bool squares);

// Copies rows, whose elements lie side by side, into whole panels that follow each other.
struct PanelRowsArguments {
  const std::byte* source = nullptr;
  int64_t row_stride = 0, depth = 0, panels = 0;
  std::byte* into = nullptr;
};

Function<PanelRowsArguments> panel_rows_function(Jit& jit, int64_t panel_row_bytes);

// The same for BF16 rows, each two of which make a row of pairs. What they lack is filled with
// zeros.
struct PanelPairsArguments {
  const std::byte* source = nullptr;
  int64_t row_stride = 0, rows = 0, columns = 0;
  std::byte* into = nullptr;
};

Function<PanelPairsArguments> panel_pairs_function(Jit& jit);

// Element k of row r becomes the F32 at into + k * stride + 4 * r.
struct TransposeSpec {
  DType dtype = DType::F32;
  bool finds_wild = false;
};

struct TransposeArguments {
  const std::byte* const* rows = nullptr;
  int64_t count = 0;  // Whole vectors.
  int64_t offset = 0;
  int64_t depth = 0;  // At least `least_transposed_depth` of F32.
  std::byte* into = nullptr;
  int64_t stride = 0;
  uint32_t* wild = nullptr;  // For each row, 0 if all its elements are finite.
};

Function<TransposeArguments> transpose_function(Jit& jit, const TransposeSpec& spec);

// ---- Sparse products: up to kSparseVectors vectors of F32 rows times pairs of pruned columns.
//
// The block and the sums are in lines, each of which holds one element of every row, in a power of
// two of vectors. Offsets are those that lines of one vector would have.

inline constexpr int kSparseVectors = 4;

struct SparsePair {
  std::array<uint16_t, 2> offsets;  // Of the two columns' sums.
  uint32_t entries;                 // At least 1.
};

// Two weights of each column, in turn. Padding is a zero with offset 0.
struct SparseEntry {
  std::array<float, 4> values;
  std::array<uint16_t, 4> offsets;
};

struct SparseArguments {
  const std::byte* weights = nullptr;  // Each pair is followed by its entries.
  int64_t pairs = 0;
  const std::byte* block = nullptr;  // Its first line is zeros.
  std::byte* sums = nullptr;
  int64_t resume = 0;  // If not 0, what is stored is added to the sums.
};

Function<SparseArguments> sparse_function(Jit& jit, int vectors);

// ---- Dot products: a few rows of floats times columns whose elements lie side by side too.

inline constexpr int kMostDotRows = 6, kDotColumns = 4;
inline int dot_rows(const Target& target) { return kMostDotRows * target.vector_registers / 32; }

struct DotArguments {
  const std::byte* const* a = nullptr;
  int64_t a_offset = 0;  // If not 0, what is stored is added to the sums.
  const std::byte* b = nullptr;
  int64_t column_stride = 0, columns = 0;
  int64_t depth = 0;          // At least a vector.
  std::byte* sums = nullptr;  // Written kDotColumns at a time.
  int64_t sums_stride = 0;
  // `dot_prefetches` steps are taken for each vector of the depth.
  const std::byte* prefetch = nullptr;
  int64_t prefetch_step = 0;
  int64_t odd = 0;  // As in TileArguments.
};

inline int64_t dot_prefetches(const Target& target) {
  return kDotColumns * target.vector_bytes / 64;
}
Function<DotArguments> dot_function(Jit& jit, DType dtype, int rows, bool bf16_pairs = false);

// ---- Paired products: F32 tiles with a quarter fewer multiplications.

inline constexpr int kMostPairedRows = 8;
// The pattern of paired and plain products repeats after this depth.
inline constexpr int kPairedPeriod = 8;

// It stands before its scaled elements: [periods, rows, period].
struct alignas(64) PairedTile {
  std::array<float, kMostPairedRows> surplus;  // What the row's own pairs add to each of its sums.
  std::array<float, kMostPairedRows> unscale;
  std::array<int64_t, kMostPairedRows> offsets;  // Of each row's sums.
};

struct PairedRows {
  // Each row's sum of squares, sum of absolute values, and the OR of its elements.
  std::array<float, kMostPairedRows> squares, magnitudes;
  std::array<uint32_t, kMostPairedRows> bits;
  std::array<float, kMostPairedRows> scales;
};

struct PairedRowsArguments {
  // As in TileArguments. With several blocks, the depth is a multiple of the period.
  const std::byte* const* a = nullptr;
  int64_t a_stride = 0, a_offset = 0, blocks = 1, depth = 0;
  PairedRows* rows = nullptr;
  PairedTile* tile = nullptr;
};

// For each column of a panel.
struct alignas(64) PairedColumns {
  std::array<float, 32> surplus, squares;
  std::array<int32_t, 32> tiny;   // How many elements are.
  std::array<uint32_t, 32> bits;  // The OR of some elements.
};

struct PairedColumnsArguments {
  const std::byte* b = nullptr;
  int64_t depth = 0;
  float tiny = 0;
  PairedColumns* columns = nullptr;
  std::byte* widened = nullptr;  // Gets the panel in F32, if that is narrower.
};

inline int64_t paired_prefetches(const Target& target) { return target.vector_bytes == 64 ? 4 : 1; }

// Multiplies tiles with one panel.
struct PairedArguments {
  const std::byte* first = nullptr;
  int64_t tiles = 0, tile_bytes = 0, depth = 0;
  const std::byte* b = nullptr;
  const PairedColumns* columns = nullptr;
  // A row whose sums all stay below this, before they are unscaled, has lost too many digits. It is
  // marked with a 0 in `sound`, and its sums count as 0.
  float least = 0;
  uint8_t* sound = nullptr;
  std::byte* sums = nullptr;
  int64_t resume = 0;
  // `prefetch_step` bytes, which are at most `paired_prefetches` lines, are fetched for each
  // period.
  const std::byte* prefetch = nullptr;
  int64_t prefetch_step = 0;
};

// Sets all of `rows` but the scales.
Function<PairedRowsArguments> measure_rows_function(Jit& jit, int rows);
// Sets the tile's elements and surplus, from the scales.
Function<PairedRowsArguments> scale_rows_function(Jit& jit, int rows);
// No I8 code counts as tiny.
Function<PairedColumnsArguments> measure_columns_function(Jit& jit, DType weights);
Function<PairedArguments> paired_function(Jit& jit, int rows);

// ---- Convolution with narrow groups: a few neighbouring pixels of one output row, for all
// channels.

struct DepthwiseSpec {
  DType input = DType::F32, weights = DType::F32;
  int width = 1;  // Channels at a time.
  int group = 1;  // The channels of one group, which divide `width`.
  int64_t pixels = 1, window = 1, stride = 1, dilation = 1;
  // The input columns in [first, end), counted from the first window's start, are not padding.
  int64_t first = 0, end = 0;
  BodySpec epilogue;
};

struct DepthwiseRow {
  const std::byte* input = nullptr;    // Its pixel 0.
  const std::byte* weights = nullptr;  // [window, group, channels]
};

struct DepthwiseArguments {
  const DepthwiseRow* rows = nullptr;
  int64_t row_count = 0;
  int64_t input_offset = 0;  // Of column `first`.
  int64_t pixel_stride = 0, channels = 0;
  int64_t first_channel = 0, end_channel = 0;  // Those to compute.
  int64_t tiles = 1;                           // Side by side.
  Bindings bindings;
  int64_t row = 0;  // The first pixel's, in the epilogue.
};

Function<DepthwiseArguments> depthwise_function(Jit& jit, const DepthwiseSpec& spec);

// ---- Winograd's transforms of one tile of F32 pixels, whose points are in row-major order.

// What the pixels are: those that a tile's windows cover, the 3x3 taps, or the tile's own.
enum class WinogradOperand : uint8_t { Pixels, Weights, Gradient };

struct WinogradInputArguments {
  const std::byte* const* pixels = nullptr;
  int64_t table_stride = 0;  // From the address of one pixel to that of the next.
  int64_t channels = 0;
  std::byte* points = nullptr;
  int64_t point_stride = 0;
  int64_t offset = 0;  // Of the first channel in each pixel.
};

inline constexpr int64_t kWinogradPixelBytes = 256;

struct WinogradOutputArguments {
  const std::byte* points = nullptr;
  int64_t point_stride = 0;
  int64_t bytes = 0;            // Of one pixel: whole vectors, and at most kWinogradPixelBytes.
  std::byte* pixels = nullptr;  // kWinogradPixelBytes apart.
  float* magnitudes = nullptr;  // Of each pixel: the sum of its absolute values.
};

// Adds the points of a weight gradient to its 3x3 taps.
struct WinogradTapsArguments {
  const std::byte* points = nullptr;
  int64_t point_stride = 0;
  int64_t bytes = 0;  // Of one tap: whole vectors.
  std::byte* taps = nullptr;
  int64_t tap_stride = 0;
  float* magnitudes = nullptr;  // A vector for each tap, to which absolute values are added.
};

Function<WinogradInputArguments> winograd_input_function(Jit& jit, const Shape& tile,
                                                         WinogradOperand operand);
Function<WinogradTapsArguments> winograd_taps_function(Jit& jit, const Shape& tile);
Function<WinogradOutputArguments> winograd_output_function(Jit& jit, const Shape& tile);

}  // namespace glow::cpu
