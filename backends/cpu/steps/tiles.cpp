#include "backends/cpu/steps/tiles.h"

#include <bit>
#include <limits>

#include "torch_glow/kernels/body_builder.h"
#include "torch_glow/kernels/loop_order.h"

namespace glow::cpu {
namespace {

// From this cost on, an epilogue is limited by latency unless it has four vectors in flight.
constexpr int64_t kLongChain = 16;
// Fetching a panel from memory, mostly hidden by prefetching, in half rows multiplied with it.
constexpr int64_t kPanelPrice = 12;
// Fetching a row of a panel from another core's cache.
constexpr int64_t kMoveCycles = 16;
// An epilogue of at most this cost runs on the registers, where its loads and stores overlap the
// next tile's products. That matters only when tiles are shallow: 10% on MobileNetV2.
constexpr int64_t kCheapEpilogue = 12, kShallow = 1024;
// Products of codes are four times as fast with VNNI, and gain 5 to 12% on Zen 5 from dearer ones.
// Without it their sums are in memory anyway.
constexpr int64_t kCheapIntegerEpilogue = 24;

bool is_cheap(const Body& epilogue, DType weights, const Target& target) {
  if (weights != DType::I32) return cost(epilogue) <= kCheapEpilogue;
  return target.integer_dot == IntegerDot::Vnni && cost(epilogue) <= kCheapIntegerEpilogue;
}

// The same for all tiles, so that equal rows give equal sums.
int last_quarters(const Target& target, DType weights, RowTiles tiles, int64_t columns,
                  TileForm form) {
  const int64_t panel = target.panel(sum_type(weights));
  const int64_t quarters = ceil_div(4 * (columns % panel), panel);
  // Short tiles need several panels at once to cover their latency. And a tensor times its own
  // transposition is symmetric only if all columns are summed in one order.
  const bool is_alike = tiles.height(tiles.count() - 1) < 4 || tiles.rows == columns;
  if (form.strided_a || (columns > panel && is_alike) || quarters == 4 ||
      quarters * tiles.height(0) > target.vector_registers - 4) {
    return 0;
  }
  return static_cast<int>(quarters);
}

}  // namespace

std::pair<Range, Range> grid_share(const Worker& worker, int64_t tiles, int64_t panels,
                                   int64_t chunk, int64_t row_price, int64_t depth) {
  if (worker.size == 1) return {{0, tiles}, {0, panels}};
  int64_t best = 1, least = std::numeric_limits<int64_t>::max();
  for (int64_t across = 1; across <= std::min<int64_t>(worker.size, panels); ++across) {
    const int64_t my_tiles = ceil_div(tiles, worker.size / across),
                  my_panels = ceil_div(panels, across);
    const int64_t price =
        my_tiles * kTileRows * (2 * my_panels + row_price) +
        kPanelPrice * my_panels * ceil_div(my_tiles, chunk) +
        2 * my_tiles * kTileRows * my_panels * kMoveCycles * (across - 1) / across / depth;
    if (price < least) std::tie(best, least) = std::pair(across, price);
  }
  const int64_t down = worker.size / best;
  if (worker.rank >= down * best) return {};
  return {part_of(tiles, down, worker.rank / best), part_of(panels, best, worker.rank % best)};
}

TileProduct::TileProduct(Jit& jit, DType weights, int64_t rows, int64_t columns, int quarters,
                         TileForm form, const std::optional<BodySpec>& epilogue)
    : together_(std::clamp<int64_t>(
          std::bit_floor<uint64_t>((jit.target.vector_registers - 4) / (2 * rows)), 1, 4)),
      panel_(jit.target.panel(sum_type(weights))),
      panel_bytes_(jit.target.panel_bytes()) {
  const auto function = [&](int64_t panels, int part) {
    return tile_function(
        jit, {weights, static_cast<int>(rows), static_cast<int>(panels), epilogue, form, part});
  };
  const int64_t whole = quarters > 0 ? columns / panel_ : ceil_div(columns, panel_);
  if (whole > 0) single_ = function(1, 0);
  if (together_ > 1 && whole >= together_) several_ = function(together_, 0);
  if (quarters > 0) last_ = function(1, quarters);
}

void TileProduct::operator()(TileArguments& arguments, int64_t columns) const {
  const auto take = [&](const Function<TileArguments>& function, int64_t tiles, int64_t panels) {
    if (tiles == 0) return;
    arguments.tiles = tiles;
    function(arguments);
    arguments.b += panels * arguments.panel_stride;
    arguments.sums += panels * panel_bytes_;
    arguments.column += panels * panel_;
  };
  const int64_t panels =
      (last_ ? columns : columns + panel_ - 1) >> std::countr_zero<uint64_t>(panel_);
  const int64_t grouped = several_ ? panels & -together_ : 0;
  take(several_, grouped >> std::countr_zero<uint64_t>(together_), grouped);
  take(single_, panels - grouped, panels - grouped);
  if (panels * panel_ < columns) take(last_, 1, 1);
}

TileProducts::TileProducts(Jit& jit, DType weights, RowTiles tiles, int64_t columns, TileForm form)
    : quarters(last_quarters(jit.target, weights, tiles, columns, form)) {
  for (int64_t rows : {tiles[0].size(), tiles[tiles.count() - 1].size()})
    by_rows_[rows - 1] = TileProduct(jit, weights, rows, columns, quarters, form);
}

Epilogue::Epilogue(const StepContext& context, const Body& body, DType sums, int64_t columns)
    : bound_(context.generalize(body, true)) {
  const auto panel = static_cast<int>(context.jit.target.panel(sums));
  std::vector<int> widths;
  if (columns >= 2 * panel && cost(body) >= kLongChain && cost(body) < 4 * kLongChain)
    widths.push_back(2 * panel);
  if (columns >= panel) widths.push_back(panel);
  if (columns % panel != 0) widths.push_back(vector_width(panel, columns % panel));
  function_ = rectangle_function(context.jit, {bound_.spec, widths});
}

TileFinisher::TileFinisher(const StepContext& context, const Body& body, DType weights,
                           RowTiles tiles, int64_t columns, int64_t depth, TileForm form)
    : products(context.jit, weights, tiles, columns, form),
      epilogue_(context, body, sum_type(weights), columns),
      panel_(context.jit.target.panel(sum_type(weights))),
      fused_columns_(4 * (columns % panel_) == products.quarters * panel_
                         ? columns
                         : columns / panel_ * panel_) {
  if (!is_cheap(body, weights, context.jit.target) || depth > kShallow ||
      tiles.rows < 4 * kTileRows || fused_columns_ == 0) {
    return;
  }
  // Only for heights that many tiles have.
  for (int64_t tile : {tiles.count() / 4, tiles.count() * 3 / 4}) {
    const int64_t height = tiles.height(tile);
    fused_[height - 1] =
        TileProduct(context.jit, weights, height, fused_columns_,
                    fused_columns_ == columns ? products.quarters : 0, form, epilogue_.spec());
  }
}

void TileFinisher::operator()(TileArguments& arguments, int64_t rows, Range columns) const {
  if (const TileProduct& fused = fused_[rows - 1]) {
    const int64_t count =
        (fused_columns_ & (panel_ - 1)) != 0 ? columns.size() : columns.size() & -panel_;
    arguments.column = columns.begin;
    fused(arguments, count);
    columns.begin += count;
    if (columns.size() == 0) return;
  }
  const std::byte* sums = arguments.sums;
  products[rows](arguments, columns.size());
  epilogue_(arguments.bindings.slots, {arguments.row, arguments.row + arguments.row_tiles * rows},
            columns, sums, arguments.sums_stride);
}

RowConverter::RowConverter(Jit& jit, DType from, DType to, int64_t depth) {
  if (from == to) return;
  BodyBuilder b;
  b.body.outer = {b.variable(depth)};
  const Index at = flatten(b.body.outer);
  b.store(1, at, b.convert(ScalarOp::Cast, b.load(0, from, at), to));
  GeneralBody general = generalize_sizes(b.body);
  const int width = vector_width(jit.target.panel(DType::F32), depth);
  function_ = loop_function(jit, {{std::move(general.body), false}, false, width});
  parameters_ = std::move(general.parameters);
  steps_ = ceil_div(depth, width);
  row_bytes_ = size_of(to) * depth;
}

void RowConverter::operator()(std::span<const std::byte*> table, std::byte* scratch) const {
  if (!function_) return;
  for (const std::byte*& row : table) {
    const std::array slots{const_cast<std::byte*>(row), scratch};
    function_({{slots.data(), parameters_.data()}, 0, steps_});
    row = std::exchange(scratch, scratch + row_bytes_);
  }
}

BatchOffsets::BatchOffsets(const Shape& batch, const Access& operand) : batch_(batch) {
  for (int64_t axis = 0; axis < std::ssize(batch); ++axis)
    strides_.push_back(byte_stride(operand, axis));
}

BatchOffsets::BatchOffsets(const Shape& batch, const Access& operand, int64_t matrix_bytes)
    : batch_(batch), strides_(contiguous_strides(batch_shape(operand.type.shape))) {
  for (size_t axis = 0; axis < batch.size(); ++axis)
    strides_[axis] *= operand.type.shape[axis] == 1 ? 0 : matrix_bytes;
}

int64_t BatchOffsets::operator[](int64_t position) const {
  int64_t offset = 0;
  for (size_t axis = batch_.size(); axis-- > 0 && position > 0;) {
    offset += position % batch_[axis] * strides_[axis];
    position /= batch_[axis];
  }
  return offset;
}

Shape batch_shape(const Shape& shape) { return {shape.begin(), shape.end() - 2}; }

int64_t byte_stride(const Access& operand, int64_t axis) {
  return operand.strides.value()[axis < 0 ? axis + operand.type.rank() : axis] *
         size_of(operand.type.dtype);
}

int64_t product_cycles(const Target& target, DType dtype, int64_t rows, int64_t columns,
                       int64_t depth) {
  // Two vector multiply-adds a cycle, or the time to load the panel for few rows.
  return std::max<int64_t>(rows, 2) * ceil_div(columns, target.panel(dtype)) * (depth + 4);
}

}  // namespace glow::cpu
