#include "backends/cpu/steps/paired_products.h"

#include <bit>
#include <cmath>
#include <cstring>

namespace glow::cpu {
namespace {

// Within these bounds every square is far from overflow and underflow.
constexpr float kMostScale = 0x1p24F, kMostSquares = 0x1p40F;
// A row is spread over at least as many elements as this many equal ones would be.
constexpr float kLeastSpread = 16;
// So it cannot hide among a column's tiny elements, which are this share of a typical one or less.
constexpr int32_t kMostTiny = 8;
constexpr float kTiny = 0x1p-9F;
// A column's error grows with the ratio of its magnitude to the rows', either way. This bounds the
// ratio's square.
constexpr float kMostImbalance = 32;
// The largest of a row's sums in a panel has at least this share of what independent elements give.
constexpr float kLeastSum = 0.25F;
// Operands without any of these bits, such as integers, may be meant to give exact sums. With them,
// a single product has more bits than a float.
constexpr uint32_t kRowBits = 0xff, kColumnBits = 0x1ffff;
// Beside narrow weights, a row may have been rounded to F16. These reach its last three bits.
constexpr uint32_t kRoundedRowBits = 0xffff;

constexpr int64_t kMostTaps = 64, kMostPanel = 32;

// Four rows fill 16 registers. On Zen 5, whose loads then cannot keep up, eight are 1.3 times as
// fast. Seven fit the 49 or 196 pixels of an image network's last stages: 1 to 2% on ResNets.
int choose_tile_rows(const Target& target, int64_t rows) {
  const int most = target.vector_registers / 4;
  return most == 8 && rows % 49 == 0 && rows <= 196 ? 7 : most;
}

}  // namespace

struct PairedProducts::Table : std::array<const std::byte*, kMostTaps * kMostPairedRows> {};

// It stands before the paired rows' tiles.
struct alignas(64) PairedProducts::Sorted {
  int64_t paired_count = 0, plain_count = 0, zero_count = 0;
  std::array<uint16_t, kMostRows> paired, plain, zero;
  std::array<float, kMostRows> scales;  // By row.
};

PairedProducts::PairedProducts(Jit& jit, DType weights, int64_t rows)
    : tile_rows(choose_tile_rows(jit.target, rows)),
      panel_(jit.target.panel(DType::F32)),
      most_prefetch_(64 * paired_prefetches(jit.target)),
      weights_(weights),
      measure_rows_(measure_rows_function(jit, tile_rows)),
      scale_rows_(scale_rows_function(jit, tile_rows)),
      measure_columns_(measure_columns_function(jit, weights)),
      paired_(paired_function(jit, tile_rows)),
      plain_(jit, weights, tile_rows, panel_) {}

// Up to a tile of rows; the last is repeated.
void PairedProducts::gather(const TileArguments& from, std::span<const uint16_t> rows,
                            Table& table) const {
  for (int64_t tap = 0; tap < from.blocks; ++tap) {
    for (int64_t i = 0; i < tile_rows; ++i)
      table[tap * tile_rows + i] =
          from.a[tap * from.a_stride / 8 + rows[std::min(i, std::ssize(rows) - 1)]];
  }
}

int64_t PairedProducts::tile_bytes(int64_t depth) const {
  return int64_t{sizeof(PairedTile)} +
         round_up(4 * round_up(depth, kPairedPeriod) * tile_rows, alignof(PairedTile));
}

int64_t PairedProducts::scratch_bytes(int64_t rows, int64_t depth) const {
  return int64_t{sizeof(Sorted)} + ceil_div(rows, tile_rows) * tile_bytes(depth);
}

float PairedProducts::mean_square(const std::byte* panel, int64_t depth, std::byte* widened) const {
  PairedColumns columns;
  measure_columns_({panel, depth, 0, &columns, widened});
  const auto squares = std::span(columns.squares).first(panel_);
  if (!std::ranges::all_of(squares, [](float sum) { return sum < kMostSquares; })) return 0;
  const auto median = squares.begin() + panel_ / 2;
  std::ranges::nth_element(squares, median);
  return *median > 1 / kMostSquares ? *median / static_cast<float>(depth) : 0;
}

void PairedProducts::add_rows(const Block& block, int64_t first) const {
  Sorted& sorted =
      first == 0 ? *new (block.scratch) Sorted : *reinterpret_cast<Sorted*>(block.scratch);
  const TileArguments& from = block.operands;
  PairedRows rows;
  measure_rows_({from.a + first, from.a_stride, from.a_offset, from.blocks, from.depth, &rows});

  const float wanted = block.mean_square * static_cast<float>(block.depth());
  const uint32_t low_bits = weights_ == DType::F32 ? kRowBits : kRoundedRowBits;
  for (int64_t row = first; row < std::min(block.rows, first + tile_rows); ++row) {
    const float squares = rows.squares[row - first], magnitude = rows.magnitudes[row - first];
    const float ratio = 2 * wanted / squares;
    if (ratio < kMostScale * kMostScale && ratio > 1 / (kMostScale * kMostScale) &&
        magnitude * magnitude >= kLeastSpread * squares &&
        (rows.bits[row - first] & low_bits) != 0) {
      // The power of two nearest to the root of wanted / squares.
      sorted.scales[row] =
          std::bit_cast<float>(std::bit_cast<uint32_t>(std::sqrt(ratio)) & 0x7f800000);
      sorted.paired[sorted.paired_count++] = static_cast<uint16_t>(row);
      if (sorted.paired_count % tile_rows == 0)
        pack_tile(block, sorted, sorted.paired_count / tile_rows - 1);
    } else if (rows.bits[row - first] << 1 == 0) {
      sorted.zero[sorted.zero_count++] = static_cast<uint16_t>(row);
    } else {
      sorted.plain[sorted.plain_count++] = static_cast<uint16_t>(row);
    }
  }
  if (first + tile_rows >= block.rows && sorted.paired_count % tile_rows != 0)
    pack_tile(block, sorted, sorted.paired_count / tile_rows);
}

void PairedProducts::pack_tile(const Block& block, const Sorted& sorted, int64_t tile) const {
  const auto rows = std::span(sorted.paired).first(sorted.paired_count).subspan(tile * tile_rows);
  const TileArguments& from = block.operands;
  auto* head = new (block.scratch + sizeof(Sorted) + tile * tile_bytes(block.depth())) PairedTile;
  PairedRows scaled;
  for (int64_t i = 0; i < tile_rows; ++i) {
    scaled.scales[i] = sorted.scales[rows[std::min(i, std::ssize(rows) - 1)]];
    head->unscale[i] = 1 / scaled.scales[i];
    head->offsets[i] = (i < std::ssize(rows) ? rows[i] : block.rows) * from.sums_stride;
  }
  Table table;
  gather(from, rows, table);
  scale_rows_({table.data(), int64_t{8} * tile_rows, from.a_offset, from.blocks, from.depth,
               &scaled, head});
}

bool PairedProducts::has_fit_columns(const Block& block, std::byte* widened,
                                     PairedColumns& columns) const {
  const int64_t depth = block.depth();
  measure_columns_(
      {block.operands.b, depth, kTiny * std::sqrt(block.mean_square), &columns, widened});
  const float wanted = block.mean_square * static_cast<float>(depth);
  bool fit = true;
  for (int64_t i = 0; i < panel_; ++i) {
    fit &= columns.squares[i] < wanted * kMostImbalance &&
           columns.squares[i] > wanted / kMostImbalance;
    // Codes are each uncertain by far more than what pairing adds, the zeros too.
    fit &= weights_ == DType::I8 ||
           (columns.tiny[i] <= kMostTiny && (columns.bits[i] & kColumnBits) != 0);
  }
  return fit;
}

bool PairedProducts::suits(const Block& block, std::byte* widened) const {
  const Sorted& sorted = *reinterpret_cast<const Sorted*>(block.scratch);
  PairedColumns columns;
  return 4 * sorted.plain_count <= block.rows && has_fit_columns(block, widened, columns);
}

bool PairedProducts::multiply(const Block& block, std::byte* widened, Ahead ahead) const {
  const Sorted& sorted = *reinterpret_cast<const Sorted*>(block.scratch);
  if (sorted.paired_count == 0 && sorted.plain_count > sorted.zero_count) return false;
  PairedColumns columns;
  if (!has_fit_columns(block, widened, columns)) return false;
  const TileArguments& from = block.operands;
  const int64_t depth = block.depth(), tiles = ceil_div(sorted.paired_count, tile_rows);
  // Fit columns are finite, so rows of zeros, such as the gradients of padding, add nothing.
  for (int64_t i = 0; from.resume == 0 && i < sorted.zero_count; ++i)
    std::memset(from.sums + sorted.zero[i] * from.sums_stride, 0, 4 * panel_);

  std::array<uint8_t, kMostRows> sound;
  PairedArguments product{
      .first = block.scratch + sizeof(Sorted),
      .tiles = tiles,
      .tile_bytes = tile_bytes(depth),
      .depth = depth,
      .b = weights_ == DType::F32 ? from.b : widened,
      .columns = &columns,
      .least = kLeastSum * block.mean_square * std::sqrt(static_cast<float>(depth)),
      .sound = sound.data(),
      .sums = from.sums,
      .resume = from.resume,
      .prefetch = ahead.start,
      .prefetch_step = std::min(most_prefetch_, ceil_div(size_of(weights_) * panel_ * kPairedPeriod,
                                                         std::max<int64_t>(tiles, 1)))};
  if (ahead.stride != 0) {
    // A tile fetches a line for each period, so the first few fetch them all.
    product.tiles = std::min<int64_t>(tiles, kPairedPeriod);
    product.prefetch_step = ahead.stride;
    paired_(product);
    product.first += product.tiles * product.tile_bytes;
    product.sound += product.tiles * tile_rows;
    product.tiles = tiles - product.tiles;
    product.prefetch_step = 0;
  }
  paired_(product);

  std::array<uint16_t, kMostRows> plain;
  uint16_t* end = std::copy_n(sorted.plain.data(), sorted.plain_count, plain.data());
  if (std::memchr(sound.data(), 0, sorted.paired_count) != nullptr) {
    for (int64_t i = 0; i < sorted.paired_count; ++i) {
      if (sound[i] == 0) *end++ = sorted.paired[i];
    }
  }
  for (const uint16_t* next = plain.data(); next < end; next += tile_rows)
    multiply_plainly(block, {next, std::min<size_t>(tile_rows, end - next)});
  return true;
}

void PairedProducts::multiply_plainly(const Block& block, std::span<const uint16_t> rows) const {
  Table table;
  gather(block.operands, rows, table);
  alignas(64) std::array<float, kMostPairedRows * kMostPanel> sums;
  TileArguments tile = block.operands;
  tile.a = table.data();
  tile.a_stride = int64_t{8} * tile_rows;
  tile.sums = reinterpret_cast<std::byte*>(sums.data());
  tile.sums_stride = 4 * panel_;
  tile.resume = 0;
  plain_(tile, panel_);
  for (size_t i = 0; i < rows.size(); ++i) {
    auto* into =
        reinterpret_cast<float*>(block.operands.sums + rows[i] * block.operands.sums_stride);
    const float* from = sums.data() + i * panel_;
    if (block.operands.resume == 0) {
      std::copy_n(from, panel_, into);
    } else {
      std::transform(from, from + panel_, into, into, std::plus<>());
    }
  }
}

}  // namespace glow::cpu
