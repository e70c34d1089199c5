
#include "backends/cpu/steps/geometry.h"
#include "torch_glow/kernels/loop_order.h"
#include "torch_glow/kernels/row_stages.h"
#include "torch_glow/runtime/in_place.h"

namespace glow::cpu {
namespace {

// Float sums of more terms than this in one lane are made in double. Wider steps count as so many
// lanes, so that the choice is the same with AVX-512.
constexpr int64_t kLongestFloatSum = 512, kSumLanes = 32;
// Longer rows would be kept outside the caches.
constexpr int64_t kLongestKeptRow = 1 << 16;
constexpr int64_t kLineCycles = 10;
constexpr int64_t kMostSharingRows = 6;
// In elements. Rows that come from beyond the second-level cache are prefetched, if two fit it
// well: 30% on a large layer norm. Non-temporal stores gained nothing beside that.
constexpr int64_t kLeastPrefetched = 1 << 18, kLongestPrefetchedRow = 1 << 13;
// In elements. Two such blocks of rows fit the second-level cache.
constexpr int64_t kLargestStreamedBlock = 1 << 16;
// Rows of so few vectors take longer to count than to copy, and are run whole if there are enough
// of them to share out.
constexpr int64_t kMostWholeRowSteps = 16, kLeastWholeRows = 64;
// In bytes. A block of interleaved stores stays in the first-level cache until its lines are full.
constexpr int64_t kPageBytes = 4096, kInterleavedBlock = 1 << 14;
// Workers then share out the steps of one row, so there have to be enough of those.
constexpr int64_t kLeastBlockedSteps = 16;

// Whether a body is a long and plain sum of halves, each lane to itself. Points that it repeats
// then cost nothing: a row times 65 columns is 1.6 times as fast in steps of 64 as in steps of 16.
bool waits_for_additions(const Body& body, const Loop& loop) {
  return body.inner.size() == 1 && body.inner[0].variable != loop.variable &&
         body.inner[0].extent >= 32 && cost(body) <= 8 &&
         std::ranges::any_of(body.instrs, [](const Instr& instr) {
           return instr.kind == Instr::Kind::Load && is_half(instr.dtype);
         });
}

// Several vectors at once hide the latency of long chains, unless they crowd the registers.
int choose_width(const Body& body, const Loop& loop, const Target& target) {
  const std::vector<bool> varies = varies_with(body, {loop});
  int64_t widest = 1;
  bool scattered = false;
  for (InstrId id = 0; id < body.size(); ++id) {
    const Instr& instr = body[id];
    if (varies[id] && instr.kind != Instr::Kind::Variable)
      widest = std::max(widest, size_of(instr.dtype));
    scattered |= instr.kind == Instr::Kind::Load && is_scattered(instr.index, loop, varies);
  }
  for (const Store& store : body.stores) {
    widest = std::max(widest, size_of(body[store.value].dtype));
    scattered |= is_scattered(store.index, loop, varies);
  }
  const int64_t lanes = target.vector_bytes / widest;
  const int64_t vectors = scattered || cost(body) > 256 ? 1 : cost(body) > 64 ? 2 : 4;
  int width = vector_width(
      scattered ? target.lanes(DType::F32) : std::min<int64_t>(lanes * vectors, 64), loop.extent);
  if (waits_for_additions(body, loop)) return width;
  while (width > lanes && 8 * round_up(loop.extent, width) > 9 * round_up(loop.extent, lanes))
    width /= 2;
  return width;
}

// A cache line of floats, or fewer if that repeats too many at the end.
int choose_rows(int64_t extent) {
  int64_t rows = 16;
  while (rows > extent || 4 * round_up(extent, rows) > 5 * extent) rows /= 2;
  return static_cast<int>(extent < 4 ? extent : rows);
}

// Rows that share their vectors of factors, with all their sums in registers. Sets `rows`, and may
// lessen `width`.
void fit_sums(LoopSpec& spec, const Body& body, const Target& target) {
  int64_t bytes = 0;
  for (const Instr& instr : body.instrs) {
    if (instr.kind == Instr::Kind::Reduce) bytes += spec.sums_in_double ? 8 : size_of(instr.dtype);
  }
  const int64_t extent = body.outer.end()[-2].extent;
  spec.rows = static_cast<int>(ceil_div(extent, ceil_div(extent, kMostSharingRows)));
  const int64_t room = target.vector_bytes * target.vector_registers * 3 / 4;
  while (spec.rows * spec.width * bytes > room && spec.width > target.lanes(DType::F64) * 2)
    spec.width /= 2;
  spec.rows = static_cast<int>(std::clamp<int64_t>(room / (spec.width * bytes), 1, spec.rows));
}

// One row times live weights from memory gets 50 GB/s with these prefetched, and 30 without.
Shape find_streams(const Body& body, bool inner_vectors) {
  if (body.inner.size() != 1 || trip_count(body.outer) * trip_count(body.inner) < kLeastPrefetched)
    return {};
  const Loop& along = (inner_vectors ? body.inner : body.outer).back();
  const Loop& across = (inner_vectors ? body.outer : body.inner).back();
  const int64_t block = along.extent * across.extent;
  if (!inner_vectors && (body.outer.size() < 2 || block > kLargestStreamedBlock)) return {};
  Shape slots;
  for (const Instr& load : body.instrs) {
    if (load.kind == Instr::Kind::Load && is_affine(body, load.index) &&
        load.index.coefficient(along.variable) == 1 &&
        load.index.coefficient(across.variable) == along.extent &&
        (inner_vectors || load.index.coefficient(body.outer.end()[-2].variable) == block) &&
        std::ranges::count_if(body.instrs, [&](const Instr& other) {
          return other.kind == Instr::Kind::Load && other.slot == load.slot;
        }) == 1) {
      slots.push_back(load.slot);
    }
  }
  return slots;
}

// If a body's rows lie side by side where it stores them, within a page, the bytes from one
// column to the next. Otherwise 0.
int64_t interleaved_bytes(const Body& body) {
  for (const Store& store : body.stores) {
    const int64_t across = std::abs(store.index.coefficient(body.outer.back().variable));
    const int64_t bytes = across * size_of(body[store.value].dtype);
    if (std::abs(store.index.coefficient(body.outer.end()[-2].variable)) < across &&
        bytes <= kPageBytes)
      return bytes;
  }
  return 0;
}

class LoopStep final : public Step {
 public:
  LoopStep(Body body, const StepContext& context) {
    const Target& target = context.jit.target;
    const bool inner = choose_vector_loop(body, target.lanes(DType::F32));
    const Loop vector_loop = (inner ? body.inner : body.outer).back();
    const bool tiled = body.inner.empty() && choose_partner_loop(body);
    const bool shares = !inner && !body.inner.empty() &&
                        plan_row_stages(body, false).stages.size() == 1 &&
                        choose_sharing_loop(body);
    auto [general, parameters] = context.generalize(body, false);
    parameters_ = std::move(parameters);

    LoopSpec spec{std::move(general), inner, choose_width(body, vector_loop, target)};
    if (tiled) spec.rows = choose_rows(body.outer.end()[-2].extent);
    const auto steps_of = [&](const std::vector<Loop>& loops, bool vectors) {
      return vectors
                 ? trip_count(loops) / vector_loop.extent * ceil_div(vector_loop.extent, spec.width)
                 : trip_count(loops);
    };
    const int64_t inner_steps = steps_of(body.inner, inner);
    spec.sums_in_double =
        inner_steps * (inner ? ceil_div(spec.width, kSumLanes) : 1) > kLongestFloatSum;
    if (shares) fit_sums(spec, body, target);
    steps_ = steps_of(body.outer, !inner);
    if (spec.rows > 1)
      steps_ =
          steps_ / body.outer.end()[-2].extent * ceil_div(body.outer.end()[-2].extent, spec.rows);
    const int64_t row_steps = ceil_div(vector_loop.extent, spec.width);
    spec.whole_rows = body.inner.empty() && !tiled && row_steps <= kMostWholeRowSteps &&
                      steps_ >= kLeastWholeRows * row_steps;
    spec.keeps_rows = !body.inner.empty() && inner_steps * spec.width <= kLongestKeptRow;
    spec.prefetches = inner && trip_count(body.inner) <= kLongestPrefetchedRow &&
                      trip_count(body.outer) * trip_count(body.inner) >= kLeastPrefetched;
    if (!shares) spec.streams = find_streams(body, inner);
    function_ = loop_function(context.jit, spec);
    scratch_bytes = inner_steps * kept_bytes_per_step(spec);
    cycles = steps_ * spec.rows * inner_steps * ceil_div(spec.width, target.lanes(DType::F32)) *
             (cost(body) + (tiled ? 16 : 2)) / 2;
    // However short a row is, it fetches a cache line.
    cycles = std::max(cycles, kLineCycles * (trip_count(body.outer) / body.outer.back().extent));
    if (spec.whole_rows) steps_ /= row_steps;
    const bool may_block = tiled || (!inner && !spec.whole_rows && body.outer.size() > 1 &&
                                     steps_ >= kLeastBlockedSteps * body.outer.end()[-2].extent);
    if (const int64_t bytes = may_block ? interleaved_bytes(body) : 0; bytes > 0) {
      row_tiles_ = ceil_div(body.outer.end()[-2].extent, spec.rows);
      row_steps_ = row_steps;
      block_steps_ = ceil_div(kInterleavedBlock, bytes * spec.width);
    }
  }

  void run(const Worker& worker) const override {
    const auto run_steps = [&](int64_t first, int64_t count) {
      function_({{worker.slots, parameters_.data()}, first, first + count, worker.scratch});
    };
    const Range share = worker.share(steps_ / row_tiles_);
    if (share.size() == 0) return;
    if (row_tiles_ == 1) return run_steps(share.begin, share.size());
    Geometry::for_each_chunk(share, row_steps_, block_steps_, [&](int64_t matrix, Range block) {
      for (int64_t tile = matrix * row_tiles_; tile < (matrix + 1) * row_tiles_; ++tile)
        run_steps(tile * row_steps_ + block.begin, block.size());
    });
  }

 private:
  Function<LoopArguments> function_;
  std::vector<int64_t> parameters_;
  int64_t steps_ = 0;
  // Tiles of rows whose stores interleave would share cache lines between workers. So each takes
  // all the tiles through its own part of a row's steps, a block at a time.
  int64_t row_tiles_ = 1, row_steps_ = 0, block_steps_ = 0;
};

// Whole vectors, and then the rest one element at a time, so that no point is computed twice.
class InPlaceStep final : public Step {
 public:
  InPlaceStep(Body body, const StepContext& context) {
    const Target& target = context.jit.target;
    choose_vector_loop(body, target.lanes(DType::F32));
    count_ = body.outer.back().extent;
    width_ = choose_width(body, body.outer.back(), target);
    // A model's parameters differ in size alone.
    auto [general, parameters] = context.generalize(body, true);
    parameters_ = std::move(parameters);
    LoopSpec spec{.body = std::move(general), .width = width_, .in_place = true};
    vectors_ = loop_function(context.jit, spec);
    if (count_ % width_ != 0) {
      spec.width = 1;
      elements_ = loop_function(context.jit, spec);
    }
    cycles = ceil_div(count_, target.lanes(DType::F32)) * (cost(body) + 2) / 2;
  }

  void run(const Worker& worker) const override {
    const Bindings bindings{worker.slots, parameters_.data()};
    const Range share = worker.share(count_ / width_);
    if (share.size() > 0) vectors_({bindings, share.begin, share.end, worker.scratch});
    if (worker.rank + 1 == worker.size && count_ % width_ != 0)
      elements_({bindings, count_ - count_ % width_, count_, worker.scratch});
  }

 private:
  Function<LoopArguments> vectors_, elements_;
  std::vector<int64_t> parameters_;
  int64_t count_ = 0;
  int width_ = 1;
};

// A copy that is not needed when its output has been given its input's memory, as is usual.
class KeepingStep final : public Step {
 public:
  KeepingStep(const Body& body, const StepContext& context) : copy_(body, context) {}

  void run(const Worker& worker) const override {
    if (worker.slots[0] != worker.slots[1]) copy_.run(worker);
  }

 private:
  LoopStep copy_;
};

}  // namespace

std::unique_ptr<Step> make_loop_step(const Kernel& kernel, const StepContext& context) {
  if (kernel.in_place && is_plain_copy(kernel))
    return std::make_unique<KeepingStep>(kernel.body, context);
  if (kernel.in_place) return std::make_unique<InPlaceStep>(kernel.body, context);
  return std::make_unique<LoopStep>(kernel.body, context);
}

}  // namespace glow::cpu
