// A few F32 rows times columns that are read in place, with vectors along the depth. On Zen 3 that
// is 1.6 times as fast as packing them for 6 rows, and 8% faster for 16.
#include "backends/cpu/steps/geometry.h"

namespace glow::cpu {
namespace {

// From here on, packing pays: on Zen 3, and with Zen 5's wider vectors.
constexpr int64_t kFewRows = 32, kFewWideRows = 52;
// Adding up the lanes costs about as much as a depth of 16.
constexpr int64_t kLeastDepth = 64;
// A block of this many columns and this depth stays in the first-level cache.
constexpr int64_t kBlockColumns = 8, kBlockDepth = 384;

constexpr int64_t kEpilogueColumns = 64;

class DotStep final : public Step {
 public:
  DotStep(const Kernel& kernel, const StepContext& context, Geometry geometry)
      : shape_(std::move(geometry)),
        column_stride_(shape_.packer.value().column_stride),
        panel_(context.jit.target.panel(DType::F32)),
        lanes_(context.jit.target.lanes(DType::F32)),
        prefetches_(dot_prefetches(context.jit.target)),
        tiles_(ceil_div(shape_.rows, dot_rows(context.jit.target))),
        blocks_(ceil_div(shape_.depth, kBlockDepth)),
        padding_(kernel.anchor.value().is<op::Conv>() ? 4 * shape_.depth : 0),
        epilogue_(context, kernel.body, DType::F32, shape_.columns) {
    for (int64_t tile : {int64_t{0}, tiles_ - 1}) {
      const auto height = static_cast<int>(part_of(shape_.rows, tiles_, tile).size());
      dots_[height - 1] = dot_function(context.jit, DType::F32, height, shape_.form.bf16_pairs);
    }
    scratch_bytes = shape_.rows * 4 * kEpilogueColumns;
    cycles = shape_.batches * product_cycles(context.jit.target, DType::F32, shape_.rows,
                                             shape_.columns, shape_.depth + cost(kernel.body));
  }

  void run(const Worker& worker) const override {
    const int64_t panels = ceil_div(shape_.columns, panel_);
    const Range share = worker.share(shape_.batches * panels);
    Geometry::for_each_chunk(
        share, panels, kEpilogueColumns / panel_, [&](int64_t batch, Range part) {
          run_columns(worker, batch,
                      {part.begin * panel_, std::min(shape_.columns, part.end * panel_)});
        });
  }

 private:
  void run_columns(const Worker& worker, int64_t batch, Range columns) const {
    std::array<const std::byte*, kFewWideRows> table{};
    shape_.windows.locate(worker.slots[0] + shape_.a[batch], padding_.data(), {0, shape_.rows},
                          table.data());
    DotArguments dots{.column_stride = column_stride_,
                      .sums_stride = 4 * kEpilogueColumns,
                      .prefetch_step = ceil_div(4 * kDotColumns * lanes_, prefetches_ * tiles_)};
    for (int64_t column = columns.begin; column < columns.end; column += kBlockColumns) {
      const std::byte* b = worker.slots[1] + shape_.b[batch] + column * column_stride_;
      dots.columns = std::min(kBlockColumns, columns.end - column);
      for (int64_t block = 0; block < blocks_; ++block) {
        // Whole vectors, but for the end of the last block.
        const Range vectors = part_of(shape_.depth / lanes_, blocks_, block);
        const int64_t start = vectors.begin * lanes_;
        dots.depth = (block + 1 < blocks_ ? vectors.end * lanes_ : shape_.depth) - start;
        dots.odd = shape_.odd_end({start, start + dots.depth});
        dots.a_offset = 4 * start;
        dots.b = b + 4 * start;
        // The next columns are one run of memory.
        dots.prefetch = b + kBlockColumns * (column_stride_ + 4 * start);
        for (int64_t tile = 0; tile < tiles_; ++tile) {
          const Range rows = part_of(shape_.rows, tiles_, tile);
          dots.a = table.data() + rows.begin;
          dots.sums = worker.scratch + rows.begin * dots.sums_stride + 4 * (column - columns.begin);
          dots_[rows.size() - 1](dots);
          dots.prefetch += 4 * kBlockColumns * dots.depth / tiles_;
        }
      }
    }
    const int64_t row = batch * shape_.batch_rows, origin = batch * shape_.batch_columns;
    epilogue_(worker.slots, {row, row + shape_.rows},
              {origin + columns.begin, origin + columns.end}, worker.scratch, dots.sums_stride);
  }

  Geometry shape_;
  int64_t column_stride_, panel_, lanes_, prefetches_, tiles_, blocks_;
  std::vector<std::byte> padding_;
  Epilogue epilogue_;
  std::array<Function<DotArguments>, kMostDotRows> dots_;
};

}  // namespace

bool suits_dot_step(const Geometry& shape, const Target& target) {
  return shape.packer && shape.packer->has_whole_columns() && shape.sums == DType::F32 &&
         shape.rows < (target.vector_bytes == 64 ? kFewWideRows : kFewRows) &&
         shape.depth >= kLeastDepth;
}

std::unique_ptr<Step> make_dot_step(const Kernel& kernel, const StepContext& context,
                                    Geometry geometry) {
  return std::make_unique<DotStep>(kernel, context, std::move(geometry));
}

}  // namespace glow::cpu
