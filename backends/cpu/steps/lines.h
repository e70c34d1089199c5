// Walking tensors line by line, and by element type.
#pragma once

#include <array>

#include "backends/cpu/steps/step.h"
#include "torch_glow/ir/error.h"

namespace glow::cpu {

// Calls `visit` with a value of the C++ type that holds a dtype; a half type is its bits.
template <typename Visit>
auto with_element_type(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::Bool:
    case DType::U8: return visit(uint8_t{});
    case DType::I8: return visit(int8_t{});
    case DType::I16:
    case DType::F16:
    case DType::BF16: return visit(int16_t{});
    case DType::I32: return visit(int32_t{});
    case DType::I64: return visit(int64_t{});
    case DType::F32: return visit(float{});
    case DType::F64: break;
  }
  return visit(double{});
}

// The starts of the lines of several tensors, as offsets in elements. An axis that the lines run
// along is given the extent 1.
class Lines {
 public:
  Lines() = default;
  Lines(const Shape& shape, const std::vector<Strides>& strides) : tensors_(strides.size()) {
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] == 1) continue;
      shape_.push_back(shape[axis]);
      for (const Strides& each : strides) strides_.push_back(each[axis]);
    }
  }

  int64_t count() const { return numel(shape_); }

  // `visit` gets a pointer to one offset for each tensor.
  template <typename Visit>
  void for_each(Range lines, Visit visit) const {
    if (lines.size() == 0) return;
    std::array<int64_t, 12> few{};
    const size_t needed = shape_.size() + tensors_;
    std::vector<int64_t> many(needed > few.size() ? needed : 0);
    int64_t* at = many.empty() ? few.data() : many.data();
    int64_t* offsets = at + shape_.size();
    const auto move = [&](size_t axis, int64_t steps) {
      at[axis] += steps;
      for (size_t i = 0; i < tensors_; ++i) offsets[i] += steps * strides_[axis * tensors_ + i];
    };
    for (int64_t axis = std::ssize(shape_) - 1, rest = lines.begin; axis >= 0;
         rest /= shape_[axis--])
      move(axis, rest % shape_[axis]);
    for (int64_t line = lines.begin; line < lines.end; ++line) {
      visit(static_cast<const int64_t*>(offsets));
      for (size_t axis = shape_.size(); axis-- > 0;) {
        const bool wraps = at[axis] + 1 == shape_[axis];
        move(axis, wraps ? -at[axis] : 1);
        if (!wraps) break;
      }
    }
  }

 private:
  size_t tensors_ = 0;
  Shape shape_;
  Strides strides_;  // [axis, tensor]
};

// An axis that steps over the whole of a later one in every tensor gives that one its extent.
inline void merge_axes(Shape& shape, const std::vector<Strides>& strides) {
  size_t inner = shape.size();
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] == 1) continue;
    const auto continues = [&](const Strides& each) {
      return each[axis] == each[inner] * shape[inner];
    };
    if (inner < shape.size() && std::ranges::all_of(strides, continues)) {
      shape[inner] *= std::exchange(shape[axis], 1);
    } else {
      inner = axis;
    }
  }
}

inline Shape without_axis(Shape shape, int64_t axis) {
  shape[axis] = 1;
  return shape;
}

}  // namespace glow::cpu
