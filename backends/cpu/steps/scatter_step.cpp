// Workers divide the result along one axis, and take their parts a block at a time. Each block of
// the base is copied, and then gets the updates that fall in it, in order. So the result does not
// depend on the team.
#include <bit>
#include <cstring>

#include "backends/cpu/codegen/scatter_functions.h"
#include "backends/cpu/steps/lines.h"

namespace glow::cpu {
namespace {

// Index operands follow the base and the updates. In a list of strides or offsets, the result has
// the base's place.
constexpr size_t kFirstIndex = 2;
// Places are worked out for this many updates at a time.
constexpr int64_t kBatch = 256;
// A block of this many elements is still in the first-level cache when its updates come.
constexpr int64_t kBlock = 1 << 12;
// Each block that indices choose looks at every row's index, which costs as much as folding so many
// of its elements. A result with more elements than the second number has that many blocks at
// least.
constexpr int64_t kElementsPerLook = 32, kLargeResult = 1 << 20, kLeastLargeBlocks = 16;

template <typename T>
void copy(std::byte* to, const std::byte* from, int64_t step, int64_t count) {
  if (step == 0) {
    std::fill_n(reinterpret_cast<T*>(to), count, T{*reinterpret_cast<const T*>(from)});
    return;
  }
  for (int64_t i = 0; i < count; ++i)
    reinterpret_cast<T*>(to)[i] = reinterpret_cast<const T*>(from)[i * step];
}

class ScatterStep final : public Step {
 public:
  ScatterStep(const Kernel& kernel, Jit& jit)
      : shape_(kernel.result.value().type.shape),
        result_slot_(kernel.result.value().slot),
        size_(size_of(kernel.result.value().type.dtype)) {
    const auto& [axes, combine] = *kernel.anchor.value().as<op::Scatter>();
    const DType dtype = kernel.result.value().type.dtype;
    if (shape_.empty()) shape_ = {1};
    size_t divided = 0;
    while (divided + 1 < shape_.size() && shape_[divided] == 1) ++divided;
    extent_ = shape_[divided];
    part_ = numel(shape_) / extent_;
    plan_copy(kernel);
    plan_updates(kernel, axes, axes.empty() ? op::kIndexed : axes[divided]);

    widens_ = combine && is_half(dtype);
    const int64_t copying = kernel.in_place ? 0 : numel(shape_) / 2,
                  updating = numel(kernel.operands[1].type.shape) * (row_length_ > 1 ? 1 : 2);
    cycles = copying + updating;
    most_shares = extent_;
    block_ = std::max<int64_t>(1, kBlock / part_);
    if (is_divided_by_index_) {
      // Each worker would look at every element.
      if (row_length_ == 1 && (widens_ || 4 * updating > copying)) most_shares = 1;
      int64_t blocks = 1;
      if (widens_ && row_length_ > 1) {
        blocks = std::max(row_length_ / kElementsPerLook,
                          numel(shape_) > kLargeResult ? kLeastLargeBlocks : 1);
      }
      block_ = std::max(block_, ceil_div(extent_, blocks));
    }
    block_ = std::min(block_, extent_);

    const FoldSpec fold{dtype, widens_ ? DType::F32 : dtype, combine};
    if (row_length_ == 1 && indexed_.size() == 1) {
      const Strides& steps = inner_.steps;
      elements_ =
          element_fold_function(jit, fold, steps == Strides{0, 1, 1} && indexed_[0].stride == 1);
    }
    if (!elements_ || (is_divided_by_index_ && most_shares > 1))
      rows_ = row_fold_function(jit, fold);
    if (widens_) {
      widen_ = row_fold_function(jit, {dtype, DType::F32});
      narrow_ = row_fold_function(jit, {DType::F32, dtype});
      scratch_bytes = sums_bytes() + (row_length_ > 1 ? block_rows() * (kMoveBytes + 1) : 0);
    }
  }

  void run(const Worker& worker) const override {
    const Range mine = worker.share(extent_);
    Block block{worker.slots, worker.slots[result_slot_]};
    for (int64_t first = mine.begin; first < mine.end; first += block_) {
      block.span = {first, std::min(first + block_, mine.end)};
      block.owned = {block.span.begin * part_, block.span.end * part_};
      if (worker.slots[0] != block.result) copy_base(worker.slots[0], block.result, block.owned);
      widens_ ? update_widened(block, worker.scratch) : update(block);
    }
    if (block.strayed && worker.strayed != nullptr) *worker.strayed = true;
  }

 private:
  static constexpr auto kMoveBytes = static_cast<int64_t>(sizeof(Move));

  struct IndexedAxis {
    int64_t extent = 0, stride = 0;  // In the result.
  };

  // An axis of the updates, with its strides in the result and in each operand after the base.
  struct Axis {
    int64_t extent = 1;
    Strides steps;
    bool is_divided = false;
  };

  struct Block {
    std::byte* const* slots = nullptr;
    std::byte* result = nullptr;
    Range span, owned;  // Along the divided axis, and in elements of the contiguous result.
    // If given, updates go to these F32 forms of the owned elements.
    std::byte* sums = nullptr;
    // If given, rows are widened when their first updates come, and are noted here.
    Move* widened = nullptr;
    bool* is_widened = nullptr;
    int64_t widened_count = 0;
    bool strayed = false;
  };

  int64_t sums_bytes() const { return round_up(block_ * part_ * size_of(DType::F32), 64); }
  // Rows do not overlap, so their starts differ in more than so many low bits.
  int row_bits() const { return std::bit_width(static_cast<uint64_t>(row_length_)) - 1; }
  int64_t block_rows() const { return (block_ * part_ >> row_bits()) + 1; }

  void plan_copy(const Kernel& kernel) {
    const Strides &in = kernel.operands[0].strides.value(),
                  &out = kernel.result.value().strides.value();
    if (in == out) return;
    base_lines_ = Lines(without_axis(shape_, std::ssize(shape_) - 1), {in, out});
    base_step_ = in.back();
    copy_ =
        with_element_type(kernel.operands[0].type.dtype, []<typename T>(T) { return &copy<T>; });
  }

  void plan_updates(const Kernel& kernel, const Axes& axes, int64_t divided) {
    const Strides& out = kernel.result.value().strides.value();
    const Shape& shape = kernel.operands[1].type.shape;
    const Axis none{1, Strides(kernel.operands.size())};
    std::vector<Axis> all;
    for (int64_t i = 0; i < std::ssize(shape); ++i) {
      Axis axis{shape[i], none.steps, i == divided};
      for (size_t k = 0; k < axes.size(); ++k) axis.steps[0] += axes[k] == i ? out[k] : 0;
      for (size_t k = 1; k < axis.steps.size(); ++k)
        axis.steps[k] = kernel.operands[k].strides.value()[i];
      if (axis.extent > 1 || axis.is_divided) all.push_back(std::move(axis));
    }
    for (size_t k = 0; k < axes.size(); ++k) {
      if (axes[k] == op::kIndexed) indexed_.push_back({shape_[k], out[k]});
    }
    is_divided_by_index_ = divided == op::kIndexed;

    const auto take_last = [&] {
      if (all.empty()) return Axis(none);
      Axis last = std::move(all.back());
      all.pop_back();
      return last;
    };
    Strides row_steps = none.steps;
    row_steps[0] = row_steps[1] = 1;
    if (!all.empty() && all.back().steps == row_steps && !all.back().is_divided)
      row_length_ = take_last().extent;
    inner_ = take_last();
    outer_ = take_last();
    // Updates that differ along the divided axis never meet, so that axis may come first.
    std::ranges::stable_partition(all, &Axis::is_divided);
    Shape extents;
    std::vector<Strides> strides(none.steps.size());
    for (const Axis& axis : all) {
      extents.push_back(axis.extent);
      for (size_t k = 0; k < strides.size(); ++k) strides[k].push_back(axis.steps[k]);
    }
    planes_ = Lines(extents, strides);
    if (!all.empty() && all[0].is_divided) first_ = all[0];
  }

  void copy_base(const std::byte* base, std::byte* result, Range owned) const {
    if (copy_ == nullptr) {
      std::memcpy(result + owned.begin * size_, base + owned.begin * size_, owned.size() * size_);
      return;
    }
    const int64_t length = shape_.back();
    base_lines_.for_each(
        {owned.begin / length, ceil_div(owned.end, length)}, [&](const int64_t* offsets) {
          const int64_t end = std::min(length, owned.end - offsets[1]);
          const int64_t begin = std::max<int64_t>(0, owned.begin - offsets[1]);
          copy_(result + (offsets[1] + begin) * size_,
                base + (offsets[0] + begin * base_step_) * size_, base_step_, end - begin);
        });
  }

  void update_widened(Block& block, std::byte* scratch) const {
    block.sums = scratch;
    std::byte* own = block.result + block.owned.begin * size_;
    if (row_length_ == 1) {
      const Move whole;
      widen_({scratch, own, &whole, 1, block.owned.size()});
      update(block);
      narrow_({own, scratch, &whole, 1, block.owned.size()});
      return;
    }
    block.widened = reinterpret_cast<Move*>(scratch + sums_bytes());
    block.is_widened = reinterpret_cast<bool*>(block.widened + block_rows());
    block.widened_count = 0;
    std::fill_n(block.is_widened, block_rows(), false);
    update(block);
    narrow_({own, scratch, block.widened, block.widened_count, row_length_});
  }

  // The steps along an axis whose updates may fall in the block.
  static Range steps_in(const Axis& axis, const Block& block) {
    if (!axis.is_divided) return {0, axis.extent};
    return {std::min(block.span.begin, axis.extent), std::min(block.span.end, axis.extent)};
  }

  void update(Block& block) const {
    const Range first = steps_in(first_, block), outer = steps_in(outer_, block),
                inner = steps_in(inner_, block);
    if (outer.size() == 0 || inner.size() == 0) return;
    const int64_t each = planes_.count() / first_.extent;
    const bool owns_all = !is_divided_by_index_ || block.span.size() == extent_;
    planes_.for_each({first.begin * each, first.end * each}, [&](const int64_t* offsets) {
      if (elements_ && owns_all) return fold_elements(block, offsets, outer, inner);
      for (int64_t line = outer.begin; line < outer.end; ++line) {
        for (int64_t i = inner.begin; i < inner.end; i += kBatch)
          fold_rows(block, offsets, line, {i, std::min(i + kBatch, inner.end)});
      }
    });
  }

  int64_t offset_at(const int64_t* offsets, size_t k, int64_t line, int64_t i) const {
    return offsets[k] + line * outer_.steps[k] + i * inner_.steps[k];
  }

  // Where an element of the block is updated, counted from the block's start.
  std::byte* target(const Block& block, int64_t at) const {
    return block.sums != nullptr ? block.sums + at * size_of(DType::F32)
                                 : block.result + (block.owned.begin + at) * size_;
  }

  void fold_elements(Block& block, const int64_t* offsets, Range outer, Range inner) const {
    const auto start = [&](size_t k) { return offset_at(offsets, k, outer.begin, inner.begin); };
    const auto loop = [](const Axis& axis, Range range) {
      return UpdateLoop{range.size(), axis.steps[0], axis.steps[1], axis.steps[kFirstIndex]};
    };
    elements_({target(block, start(0) - block.owned.begin), block.slots[1] + start(1) * size_,
               reinterpret_cast<const int64_t*>(block.slots[kFirstIndex]) + start(kFirstIndex),
               loop(outer_, outer), loop(inner_, inner), indexed_[0].extent, indexed_[0].stride,
               &block.strayed});
  }

  void fold_rows(Block& block, const int64_t* offsets, int64_t line, Range batch) const {
    const auto start = [&](size_t k) { return offset_at(offsets, k, line, batch.begin); };
    const int64_t count = batch.size(), to_step = inner_.steps[0], from_step = inner_.steps[1];
    std::array<int64_t, kBatch> places;
    for (int64_t i = 0, at = start(0) - block.owned.begin; i < count; ++i, at += to_step)
      places[i] = at;
    for (size_t k = kFirstIndex; const auto [extent, stride] : indexed_) {
      const int64_t* indices = reinterpret_cast<const int64_t*>(block.slots[k]) + start(k);
      const int64_t step = inner_.steps[k++];
      for (int64_t i = 0; i < count; ++i) {
        int64_t index = indices[i * step];
        if (static_cast<uint64_t>(index) >= static_cast<uint64_t>(extent)) [[unlikely]] {
          index = index < 0 ? 0 : extent - 1;
          block.strayed = true;
        }
        places[i] += index * stride;
      }
    }
    // The block's own rows are picked out without a branch.
    alignas(Move) std::array<std::byte, kBatch * kMoveBytes> room;
    auto* moves = reinterpret_cast<Move*>(room.data());
    const auto owned = static_cast<uint64_t>(block.owned.size());
    int64_t found = 0;
    for (int64_t i = 0; i < count; ++i) {
      moves[found] = {places[i], i * from_step};
      found += static_cast<uint64_t>(places[i]) < owned ? 1 : 0;
    }
    if (block.widened != nullptr) widen_new_rows(block, {moves, moves + found});
    rows_({target(block, 0), block.slots[1] + start(1) * size_, moves, found, row_length_});
  }

  void widen_new_rows(Block& block, std::span<const Move> moves) const {
    Move* fresh = block.widened + block.widened_count;
    const int bits = row_bits();
    int64_t count = 0;
    for (const Move& move : moves) {
      if (!std::exchange(block.is_widened[move.to >> bits], true))
        fresh[count++] = {move.to, move.to};
    }
    widen_({block.sums, block.result + block.owned.begin * size_, fresh, count, row_length_});
    block.widened_count += count;
  }

  Shape shape_;  // The result's.
  int32_t result_slot_;
  int64_t size_;
  // Of the divided axis, which is the first longer than 1: its extent, the elements in one of its
  // steps, and the steps in a block.
  int64_t extent_ = 1, part_ = 1, block_ = 1;
  bool is_divided_by_index_ = false, widens_ = false;

  // For a base that does not lie as the result does.
  void (*copy_)(std::byte* to, const std::byte* from, int64_t step, int64_t count) = nullptr;
  Lines base_lines_;
  int64_t base_step_ = 0;

  // The updates are planes of `outer_` by `inner_` rows, each of which has one place. `first_` is
  // the planes' first axis, if that is the divided one.
  Lines planes_;
  Axis first_, outer_, inner_;
  int64_t row_length_ = 1;
  std::vector<IndexedAxis> indexed_;

  Function<ElementFoldArguments> elements_;
  Function<RowFoldArguments> rows_, widen_, narrow_;
};

}  // namespace

std::unique_ptr<Step> make_scatter_step(const Kernel& kernel, const StepContext& context) {
  return std::make_unique<ScatterStep>(kernel, context.jit);
}

}  // namespace glow::cpu
