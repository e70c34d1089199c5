// The Interpreter's values: dense row-major arrays, whose elements are read and written as numbers.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "torch_glow/ir/types.h"

namespace glow::interpreter {

// Copies share their elements, so only the function that allocates an array writes to it.
class Array {
 public:
  Array() = default;
  // Uninitialised.
  explicit Array(TensorType type);
  // Strided elements in someone else's memory, which outlives the array.
  static Array read(TensorType type, const void* data, const Strides& strides);
  void write(void* data, const Strides& strides) const;

  const TensorType& type() const { return type_; }
  DType dtype() const { return type_.dtype; }
  const Shape& shape() const { return type_.shape; }
  int64_t size() const { return numel(type_.shape); }
  // The same bytes under another type of their size.
  Array as(TensorType type) const;

  // Element i of a float array, and of an integer or Bool array. Both are exact.
  double real(int64_t i) const;
  int64_t integer(int64_t i) const;
  std::vector<double> reals() const;
  // Converts as ScalarOp::Cast does.
  void set(int64_t i, double value);
  void set(int64_t i, int64_t value);
  // Keeps every bit. `source` has this array's dtype.
  void copy(int64_t i, const Array& source, int64_t from);

 private:
  template <typename T>
  T& at(int64_t i) const {
    return reinterpret_cast<T*>(data_.get())[i];
  }

  TensorType type_;
  int64_t width_ = 0;
  std::shared_ptr<std::byte[]> data_;
};

// Calls visit(i, offset) for each index of `shape`: i counts them in row-major order, and the
// offset is `start` plus the index times the strides.
template <typename Visit>
void walk(const Shape& shape, const Strides& strides, int64_t start, Visit visit) {
  const int64_t count = numel(shape);
  Shape index(shape.size());
  int64_t offset = start;
  for (int64_t i = 0; i < count; ++i) {
    visit(i, offset);
    for (int64_t axis = std::ssize(shape) - 1; axis >= 0; --axis) {
      if (++index[axis] < shape[axis]) {
        offset += strides[axis];
        break;
      }
      offset -= (shape[axis] - 1) * strides[axis];
      index[axis] = 0;
    }
  }
}

// Row-major strides that stay in place along every axis of extent 1.
Strides broadcasting_strides(const Shape& shape);

}  // namespace glow::interpreter
