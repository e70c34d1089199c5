#include "torch_glow/aten/strides.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "torch_glow/ir/error.h"
#include "torch_glow/kernels/coordinates.h"
#include "torch_glow/kernels/layouts.h"

namespace glow::aten {
namespace {

int64_t rank_of(MemoryFormat channels_last) {
  return channels_last == MemoryFormat::ChannelsLast ? 4 : 5;
}

bool has_strides(const Geometry& x, const Strides& strides) {
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if (x.shape[axis] != 1 && x.strides[axis] != strides[axis]) return false;
  }
  return true;
}

Strides broadcast_strides(const Geometry& x, const Shape& shape) {
  Strides strides(shape.size());
  const size_t added = shape.size() - x.shape.size();
  for (size_t axis = 0; axis < x.shape.size(); ++axis) {
    if (x.shape[axis] == shape[added + axis]) strides[added + axis] = x.strides[axis];
  }
  return strides;
}

// Positive if axis `a` belongs outside `b`, negative if inside, and 0 if no operand tells.
int compare_axes(const Shape& shape, const std::vector<Strides>& operands, int64_t a, int64_t b) {
  for (const Strides& strides : operands) {
    if (strides[a] == 0 || strides[b] == 0) continue;
    if (strides[a] != strides[b]) return strides[a] > strides[b] ? 1 : -1;
    if (shape[a] > shape[b]) return 1;
  }
  return 0;
}

// The comparison is no strict order, so only this insertion sort gives eager's answer.
Strides strides_following(const Shape& shape, const std::vector<Strides>& operands) {
  Axes order = all_axes(std::ssize(shape));
  for (int64_t next = std::ssize(order) - 2; next >= 0; --next) {
    int64_t moving = next;
    for (int64_t inner = next + 1; inner < std::ssize(order); ++inner) {
      const int verdict = compare_axes(shape, operands, order[inner], order[moving]);
      if (verdict < 0) break;
      if (verdict > 0) std::swap(order[inner], order[std::exchange(moving, inner)]);
    }
  }
  return dense_strides(shape, order);
}

struct Interval {
  int64_t first, last;
  bool meets(Interval other) const { return first <= other.last && other.first <= last; }
};

// Where the elements lie, modulo `period` unless that is 0.
Interval footprint(const Geometry& x, int64_t period) {
  const int64_t first = period == 0 ? x.offset : x.offset % period;
  int64_t last = first;
  for (size_t axis = 0; axis < x.shape.size(); ++axis) {
    last += (x.shape[axis] - 1) * (period == 0 ? x.strides[axis] : x.strides[axis] % period);
  }
  return period == 0 || last < period ? Interval{first, last} : Interval{0, period};
}

}  // namespace

Strides strides_in(MemoryFormat format, const Shape& shape) {
  if (format == MemoryFormat::Contiguous) return contiguous_strides(shape);
  decline_unless(format != MemoryFormat::Preserve && std::ssize(shape) == rank_of(format),
                 "the memory format does not suit the shape ", Listed{shape});
  return dense_strides(shape, channels_last(std::ssize(shape)));
}

bool is_contiguous(const Geometry& x, MemoryFormat format) {
  if (format == MemoryFormat::Contiguous || format == MemoryFormat::Preserve) {
    return numel(x.shape) == 0 || has_strides(x, contiguous_strides(x.shape));
  }
  return std::ssize(x.shape) == rank_of(format) && has_strides(x, strides_in(format, x.shape));
}

MemoryFormat suggested_format(const Geometry& x) {
  const int64_t rank = std::ssize(x.shape);
  if (rank < 4 || rank > 5 || x.strides[1] == 0) return MemoryFormat::Contiguous;
  const Axes order = channels_last(rank);
  int64_t least = 0;
  for (int64_t axis : order | std::views::reverse) {
    const bool ambiguous = axis == 0 && least == x.strides[1];
    if (x.shape[axis] == 0 || x.strides[axis] < least || ambiguous) return MemoryFormat::Contiguous;
    least = x.strides[axis] * x.shape[axis];
  }
  return rank == 4 ? MemoryFormat::ChannelsLast : MemoryFormat::ChannelsLast3d;
}

Strides image_strides(Geometry x, const Shape& shape) {
  if (x.shape.size() == 3) {
    x.strides.insert(x.strides.begin() + 2, x.shape[2] * x.strides[2]);
    x.shape.insert(x.shape.begin() + 2, 1);
  }
  if (suggested_format(x) == MemoryFormat::Contiguous) return contiguous_strides(shape);
  return dense_strides(shape, channels_last(std::ssize(shape)));
}

bool is_dense(const Geometry& x) {
  return numel(x.shape) == 0 || has_strides(x, dense_strides(x.shape, order_of(x.strides)));
}

Strides preserved_strides(const Geometry& x) {
  return is_dense(x) ? x.strides : strides_following(x.shape, {x.strides});
}

Strides strides_for_copy(const Geometry& x, MemoryFormat format) {
  return format == MemoryFormat::Preserve ? preserved_strides(x) : strides_in(format, x.shape);
}

Strides elementwise_strides(const Shape& shape, const std::vector<Geometry>& operands) {
  const auto all = [&](auto holds) { return std::ranges::all_of(operands, holds); };
  if (all([&](const Geometry& x) { return x.shape == shape; })) {
    for (MemoryFormat format : {MemoryFormat::Contiguous, MemoryFormat::ChannelsLast}) {
      if (all([&](const Geometry& x) { return is_contiguous(x, format); })) {
        return strides_in(format, shape);
      }
    }
    const Geometry& first = operands[0];
    if (is_dense(first) && all([&](const Geometry& x) { return x.strides == first.strides; })) {
      return first.strides;
    }
  }
  std::vector<Strides> strides;
  strides.reserve(operands.size());
  for (const Geometry& x : operands) strides.push_back(broadcast_strides(x, shape));
  return strides_following(shape, strides);
}

std::optional<Strides> view_strides(const Geometry& x, const Shape& shape) {
  if (numel(shape) == 0 && shape == x.shape) return x.strides;
  if (numel(shape) == 0 || x.shape.empty()) return contiguous_strides(shape);
  return reshaped_strides(x.shape, x.strides, shape);
}

bool may_overlap_itself(const Geometry& x) {
  if (numel(x.shape) == 0) return false;
  const Axes order = order_of(x.strides);
  int64_t reach = 0;
  for (int64_t axis : order | std::views::reverse) {
    if (x.shape[axis] > 1 && x.strides[axis] <= reach) return true;
    reach += (x.shape[axis] - 1) * x.strides[axis];
  }
  return false;
}

bool may_overlap(const Geometry& a, const Geometry& b) {
  if (numel(a.shape) == 0 || numel(b.shape) == 0) return false;
  // Interleaved views, such as two columns of a matrix, are apart modulo one of their strides.
  Strides periods = a.strides;
  periods.insert(periods.end(), b.strides.begin(), b.strides.end());
  periods.push_back(0);
  return std::ranges::all_of(
      periods, [&](int64_t period) { return footprint(a, period).meets(footprint(b, period)); });
}

}  // namespace glow::aten
