// Workers divide the result along one axis. Each copies its part of the base, and then goes through
// the updates in order and applies those that fall in it, so the result does not depend on the
// team.
#include <cstring>
#include <limits>

#include "backends/cpu/steps/lines.h"

namespace glow::cpu {
namespace {

// Index operands follow the base and the updates.
constexpr size_t kFirstIndex = 2;

struct IndexedAxis {
  int64_t extent = 0, stride = 0;  // In the result.
  int64_t step = 0;                // Of its index operand, along a line of updates.
};

// Places are worked out for this many updates at a time.
constexpr int64_t kBatch = 256;

// Update i goes to start + i * step + its clamped index * stride.
struct Places {
  int64_t start = 0, step = 0;
  const int64_t* indices = nullptr;
  IndexedAxis axis;

  int64_t operator[](int64_t i) const {
    return start + i * step +
           std::clamp<int64_t>(indices[i * axis.step], 0, axis.extent - 1) * axis.stride;
  }
};

// The loops that depend on the dtype and the fold.
struct Loops {
  void (*copy)(std::byte* to, const std::byte* from, int64_t step, int64_t count);
  void (*fold_rows)(std::byte* to, Places places, Range owned, const std::byte* from, int64_t step,
                    int64_t count, int64_t length);
  void (*fold_at)(std::byte* to, Places places, Range owned, const std::byte* from, int64_t step,
                  int64_t count);
};

template <typename T>
void copy(std::byte* to, const std::byte* from, int64_t step, int64_t count) {
  if (step == 0) {
    std::fill_n(reinterpret_cast<T*>(to), count, T{*reinterpret_cast<const T*>(from)});
    return;
  }
  for (int64_t i = 0; i < count; ++i)
    reinterpret_cast<T*>(to)[i] = reinterpret_cast<const T*>(from)[i * step];
}

template <typename T, typename Fold>
void fold_rows(std::byte* to, Places places, Range owned, const std::byte* from, int64_t step,
               int64_t count, int64_t length) {
  // The worker's own rows are picked out without a branch.
  std::array<std::pair<int64_t, int64_t>, kBatch> own;
  size_t found = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t at = places[i];
    own[found] = {at, i * step};
    found += static_cast<uint64_t>(at - owned.begin) < static_cast<uint64_t>(owned.size());
  }
  for (const auto& [at, source] : std::span(own).first(found)) {
    T* row = reinterpret_cast<T*>(to) + at;
    const T* update = reinterpret_cast<const T*>(from) + source;
#pragma omp simd
    for (int64_t i = 0; i < length; ++i) row[i] = Fold()(row[i], update[i]);
  }
}

template <typename T, typename Fold>
void fold_at(std::byte* to, Places places, Range owned, const std::byte* from, int64_t step,
             int64_t count) {
  T* result = reinterpret_cast<T*>(to);
  const auto [extent, stride, index_step] = places.axis;
  // The usual case: all of the updates go into one owned row.
  if (places.step == 0 && stride == 1 && index_step == 1 && step == 1 &&
      places.start >= owned.begin && extent <= owned.end - places.start) {
    result += places.start;
    for (int64_t i = 0; i < count; ++i) {
      int64_t at = places.indices[i];
      if (static_cast<uint64_t>(at) >= static_cast<uint64_t>(extent)) [[unlikely]]
        at = at < 0 ? 0 : extent - 1;
      result[at] = Fold()(result[at], reinterpret_cast<const T*>(from)[i]);
    }
    return;
  }
  for (int64_t i = 0; i < count; ++i) {
    const int64_t at = places[i];
    if (static_cast<uint64_t>(at - owned.begin) < static_cast<uint64_t>(owned.size()))
      result[at] = Fold()(result[at], reinterpret_cast<const T*>(from)[i * step]);
  }
}

Loops loops_for(DType dtype, std::optional<ScalarOp> combine) {
  return with_element_type(dtype, [&]<typename T>(T) {
    const auto loops = []<typename Fold>(Fold) {
      return Loops{copy<T>, fold_rows<T, Fold>, fold_at<T, Fold>};
    };
    return combine ? with_fold<T>(*combine, loops) : loops([](T, T update) { return update; });
  });
}

class ScatterStep final : public Step {
 public:
  explicit ScatterStep(const Kernel& kernel)
      : operands_(kernel.operands),
        result_(kernel.result.value()),
        axes_(kernel.anchor.value().as<op::Scatter>()->axes),
        size_(size_of(result_.type.dtype)),
        loops_(loops_for(result_.type.dtype, kernel.anchor.value().as<op::Scatter>()->combine)) {
    // A leading axis of extent 1 gives 0-dim updates a line.
    for (size_t i = 1; i < operands_.size(); ++i) {
      operands_[i].type.shape.insert(operands_[i].type.shape.begin(), 1);
      operands_[i].strides.value().insert(operands_[i].strides.value().begin(), 0);
    }
    const Strides& out = result_.strides.value();
    placement_.resize(operands_[1].type.shape.size());
    for (size_t axis = 0; axis < axes_.size(); ++axis) {
      if (axes_[axis] != op::kIndexed) {
        placement_[++axes_[axis]] += out[axis];
      } else {
        indexed_.push_back({result_.type.shape[axis], out[axis],
                            operands_[kFirstIndex + indexed_.size()].strides.value().back()});
      }
      if (result_.type.shape[divided_] == 1) divided_ = axis;
    }
    const Shape& updates = operands_[1].type.shape;
    by_rows_ =
        updates.size() > 1 && placement_.back() == 1 && operands_[1].strides.value().back() == 1 &&
        std::ranges::all_of(indexed_, [](const IndexedAxis& axis) { return axis.step == 0; });
    for (size_t i = 0; by_rows_ && i < indexed_.size(); ++i)
      indexed_[i].step = operands_[kFirstIndex + i].strides.value().end()[-2];
    const int64_t copying = kernel.in_place ? 0 : numel(result_.type.shape) / 2,
                  updating = numel(updates) * (by_rows_ ? 1 : 4);
    cycles = copying + updating;
    // Each worker would look at every element, and mispredict whose it is.
    if (!by_rows_ && !axes_.empty() && axes_[divided_] == op::kIndexed && 2 * updating > copying)
      most_shares = 1;
  }

  void run(const Worker& worker) const override {
    const Shape& shape = result_.type.shape;
    const Range mine = worker.share(shape.empty() ? 1 : shape[divided_]);
    if (mine.size() == 0) return;
    std::byte* result = worker.slots[result_.slot];
    // The result is contiguous, so a worker's part is one stretch of it.
    const int64_t part = shape.empty() ? 1 : numel(shape) / shape[divided_];
    const Range owned{mine.begin * part, mine.end * part};
    if (worker.slots[0] != result) copy_base(worker.slots[0], result, owned);
    apply_updates(worker, result, mine, owned);
  }

 private:
  void copy_base(const std::byte* base, std::byte* result, Range owned) const {
    const Shape& shape = result_.type.shape;
    const Strides& strides = operands_[0].strides.value();
    if (strides == result_.strides) {
      std::memcpy(result + owned.begin * size_, base + owned.begin * size_, owned.size() * size_);
      return;
    }
    const int64_t length = shape.back(), step = strides.back();
    const Lines lines(without_axis(shape, result_.type.rank() - 1),
                      {strides, result_.strides.value()});
    lines.for_each({owned.begin / length, ceil_div(owned.end, length)},
                   [&](const int64_t* offsets) {
                     const int64_t end = std::min(length, owned.end - offsets[1]);
                     const int64_t begin = std::max<int64_t>(0, owned.begin - offsets[1]);
                     loops_.copy(result + (offsets[1] + begin) * size_,
                                 base + (offsets[0] + begin * step) * size_, step, end - begin);
                   });
  }

  void apply_updates(const Worker& worker, std::byte* result, Range mine, Range owned) const {
    Shape shape = operands_[1].type.shape;
    std::vector<Strides> strides{placement_};
    for (size_t i = 1; i < operands_.size(); ++i) strides.push_back(operands_[i].strides.value());
    // Where the divided axis is one of the updates', other workers' updates need not even be read.
    std::vector<int64_t> starts(strides.size());
    if (const int64_t axis = axes_.empty() ? op::kIndexed : axes_[divided_]; axis != op::kIndexed) {
      shape[axis] = std::min(mine.end, shape[axis]) - mine.begin;
      if (shape[axis] <= 0) return;
      for (size_t i = 0; i < strides.size(); ++i) starts[i] = mine.begin * strides[i][axis];
    }
    const int64_t row_length = by_rows_ ? std::exchange(shape.back(), 1) : 1;
    const size_t along = shape.size() - (by_rows_ ? 2 : 1);
    const int64_t length = std::exchange(shape[along], 1), out_step = placement_[along],
                  in_step = strides[1][along];
    const Lines lines(shape, strides);
    lines.for_each({0, lines.count()}, [&](const int64_t* offsets) {
      const std::byte* updates = worker.slots[1] + (starts[1] + offsets[1]) * size_;
      // Several index operands are first added up into one.
      std::array<int64_t, kBatch> sums;
      const auto find_places = [&](int64_t first, int64_t count) {
        const auto places_by = [&](size_t i, int64_t start, int64_t step) {
          const size_t k = kFirstIndex + i;
          return Places{start, step,
                        reinterpret_cast<const int64_t*>(worker.slots[k]) + starts[k] + offsets[k] +
                            first * indexed_[i].step,
                        indexed_[i]};
        };
        const int64_t start = starts[0] + offsets[0] + first * out_step;
        if (indexed_.size() == 1) return places_by(0, start, out_step);
        std::fill_n(sums.begin(), count, 0);
        for (size_t axis = 0; axis < indexed_.size(); ++axis) {
          const Places part = places_by(axis, 0, 0);
          for (int64_t i = 0; i < count; ++i) sums[i] += part[i];
        }
        return Places{start, out_step, sums.data(), {std::numeric_limits<int64_t>::max(), 1, 1}};
      };
      for (int64_t first = 0; first < length; first += kBatch) {
        const int64_t count = std::min(kBatch, length - first);
        const Places places = find_places(first, count);
        const std::byte* from = updates + first * in_step * size_;
        if (by_rows_) {
          loops_.fold_rows(result, places, owned, from, in_step, count, row_length);
        } else {
          loops_.fold_at(result, places, owned, from, in_step, count);
        }
      }
    });
  }

  std::vector<Access> operands_;
  Access result_;
  Axes axes_;
  int64_t size_;
  Loops loops_;
  Strides placement_;  // How far each axis of the updates moves in the result.
  std::vector<IndexedAxis> indexed_;
  bool by_rows_ = false;  // A line is then of whole rows, each of which has one place.
  size_t divided_ = 0;    // The result's first axis longer than 1.
};

}  // namespace

std::unique_ptr<Step> make_scatter_step(const Kernel& kernel) {
  return std::make_unique<ScatterStep>(kernel);
}

}  // namespace glow::cpu
