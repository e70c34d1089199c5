// Workers divide the result along one axis. Each copies its part of the base, and then goes through
// the updates in order and applies those that fall in it, so the result does not depend on the
// team.
#include <cstring>

#include "backends/cpu/steps/lines.h"

namespace glow::cpu {
namespace {

// Index operands follow the base and the updates.
constexpr size_t kFirstIndex = 2;

struct IndexedAxis {
  int64_t extent = 0, stride = 0;  // In the result.
  int64_t step = 0;                // Of its index operand, along a line of updates.
};

template <typename T, typename Fold>
class ScatterStep final : public Step {
 public:
  ScatterStep(const Kernel& kernel, Fold fold)
      : fold_(fold),
        operands_(kernel.operands),
        result_(kernel.result.value()),
        axes_(kernel.anchor.value().as<op::Scatter>()->axes) {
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
    cycles =
        numel(result_.type.shape) / 2 + numel(operands_[1].type.shape) * (is_by_rows() ? 1 : 4);
  }

  void run(const Worker& worker) const override {
    const Shape& shape = result_.type.shape;
    const Range mine = worker.share(shape.empty() ? 1 : shape[divided_]);
    if (mine.size() == 0) return;
    T* result = reinterpret_cast<T*>(worker.slots[result_.slot]);
    // The result is contiguous, so a worker's part is one stretch of it.
    const int64_t part = shape.empty() ? 1 : numel(shape) / shape[divided_];
    const Range owned{mine.begin * part, mine.end * part};
    copy_base(reinterpret_cast<const T*>(worker.slots[0]), result, owned);
    apply_updates(worker, result, mine, owned);
  }

 private:
  bool is_by_rows() const {
    return std::ranges::all_of(indexed_, [](const IndexedAxis& axis) { return axis.step == 0; });
  }

  void copy_base(const T* base, T* result, Range owned) const {
    const Shape& shape = result_.type.shape;
    const Strides& strides = operands_[0].strides.value();
    if (strides == result_.strides) {
      std::memcpy(result + owned.begin, base + owned.begin, owned.size() * sizeof(T));
      return;
    }
    const int64_t length = shape.back(), step = strides.back();
    const Lines lines(without_axis(shape, result_.type.rank() - 1),
                      {strides, result_.strides.value()});
    lines.for_each({owned.begin / length, ceil_div(owned.end, length)},
                   [&](const int64_t* offsets) {
                     const int64_t end = std::min(length, owned.end - offsets[1]);
                     for (int64_t i = std::max<int64_t>(0, owned.begin - offsets[1]); i < end; ++i)
                       result[offsets[1] + i] = base[offsets[0] + i * step];
                   });
  }

  void apply_updates(const Worker& worker, T* result, Range mine, Range owned) const {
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
    const int64_t length = std::exchange(shape.back(), 1), out_step = placement_.back(),
                  in_step = strides[1].back();
    const bool by_rows = is_by_rows() && out_step == 1 && in_step == 1;
    const Lines lines(shape, strides);
    lines.for_each({0, lines.count()}, [&](const int64_t* offsets) {
      const T* updates = reinterpret_cast<const T*>(worker.slots[1]) + starts[1] + offsets[1];
      const auto place = [&](int64_t i) {
        int64_t at = starts[0] + offsets[0] + i * out_step;
        for (size_t k = kFirstIndex; const IndexedAxis& axis : indexed_) {
          const int64_t index = reinterpret_cast<const int64_t*>(
              worker.slots[k])[starts[k] + offsets[k] + i * axis.step];
          at += std::clamp<int64_t>(index, 0, axis.extent - 1) * axis.stride;
          ++k;
        }
        return at;
      };
      if (by_rows) {
        const int64_t at = place(0);
        if (at >= owned.begin && at < owned.end) fold_row(result + at, updates, length);
        return;
      }
      for (int64_t i = 0; i < length; ++i) {
        const int64_t at = place(i);
        if (at >= owned.begin && at < owned.end)
          result[at] = fold_(result[at], updates[i * in_step]);
      }
    });
  }

  void fold_row(T* __restrict row, const T* __restrict updates, int64_t length) const {
    for (int64_t i = 0; i < length; ++i) row[i] = fold_(row[i], updates[i]);
  }

  Fold fold_;
  std::vector<Access> operands_;
  Access result_;
  Axes axes_;
  Strides placement_;  // How far each axis of the updates moves in the result.
  std::vector<IndexedAxis> indexed_;
  size_t divided_ = 0;  // The result's first axis longer than 1.
};

}  // namespace

std::unique_ptr<Step> make_scatter_step(const Kernel& kernel) {
  return with_element_type(kernel.operands[0].type.dtype, [&]<typename T>(T) {
    const auto make = [&]<typename Fold>(Fold fold) -> std::unique_ptr<Step> {
      return std::make_unique<ScatterStep<T, Fold>>(kernel, fold);
    };
    const auto& combine = kernel.anchor.value().as<op::Scatter>()->combine;
    return combine ? with_fold<T>(*combine, make) : make([](T, T update) { return update; });
  });
}

}  // namespace glow::cpu
