#include "backends/interpreter/array.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "torch_glow/ir/error.h"

namespace glow::interpreter {
namespace {

constexpr int kF16Sign = 0x8000, kF16Infinity = 0x7c00, kF16NaN = 0x7e00;

uint16_t to_f16(float x) {
  const int sign = std::signbit(x) ? kF16Sign : 0;
  const float size = std::fabs(x);
  if (std::isnan(x)) return sign | kF16NaN;
  if (size >= 65520) return sign | kF16Infinity;
  // The leading bit of the significand, and a carry out of it, add to the exponent's field.
  const int exponent = std::max(std::ilogb(size), -14);
  const int significand = static_cast<int>(std::nearbyint(std::ldexp(size, 10 - exponent)));
  return sign | (((exponent + 14) << 10) + significand);
}

double from_f16(uint16_t bits) {
  const int field = (bits & kF16Infinity) >> 10, fraction = bits & 0x3ff;
  double size = std::ldexp(field == 0 ? fraction : 0x400 + fraction, std::max(field, 1) - 25);
  if (field == 31) size = fraction == 0 ? INFINITY : NAN;
  return (bits & kF16Sign) != 0 ? -size : size;
}

uint16_t to_bf16(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  if (std::isnan(x)) return (bits >> 16) | 0x40;
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

template <typename Integer>
int64_t truncate(double x) {
  constexpr Integer kLeast = std::numeric_limits<Integer>::min();
  constexpr auto kBound = static_cast<double>(kLeast);
  return x > kBound && x < -kBound ? static_cast<Integer>(x) : kLeast;
}

void copy_element(void* to, const void* from, int64_t width) {
  // A constant length lets the compiler inline the copy.
  switch (width) {
    case 1: std::memcpy(to, from, 1); break;
    case 2: std::memcpy(to, from, 2); break;
    case 4: std::memcpy(to, from, 4); break;
    default: std::memcpy(to, from, 8);
  }
}

}  // namespace

Array::Array(TensorType type)
    : type_(std::move(type)), width_(size_of(type_.dtype)), data_(new std::byte[type_.bytes()]) {}

Array Array::read(TensorType type, const void* data, const Strides& strides) {
  const auto* bytes = static_cast<const std::byte*>(data);
  if (strides == contiguous_strides(type.shape)) {
    Array borrowed;
    borrowed.data_ = {std::shared_ptr<void>(), const_cast<std::byte*>(bytes)};
    return borrowed.as(std::move(type));
  }
  Array array(std::move(type));
  const int64_t width = array.width_;
  walk(array.shape(), strides, 0, [&](int64_t i, int64_t offset) {
    copy_element(&array.data_[i * width], bytes + offset * width, width);
  });
  return array;
}

void Array::write(void* data, const Strides& strides) const {
  walk(shape(), strides, 0, [&](int64_t i, int64_t offset) {
    copy_element(static_cast<std::byte*>(data) + offset * width_, &data_[i * width_], width_);
  });
}

Array Array::as(TensorType type) const {
  Array alias = *this;
  alias.width_ = size_of(type.dtype);
  alias.type_ = std::move(type);
  return alias;
}

double Array::real(int64_t i) const {
  switch (dtype()) {
    case DType::F16: return from_f16(at<uint16_t>(i));
    case DType::BF16: return std::bit_cast<float>(uint32_t{at<uint16_t>(i)} << 16);
    case DType::F32: return at<float>(i);
    case DType::F64: return at<double>(i);
    default: fail(type_, " was read as a float");
  }
}

int64_t Array::integer(int64_t i) const {
  switch (dtype()) {
    case DType::Bool:
    case DType::U8: return at<uint8_t>(i);
    case DType::I8: return at<int8_t>(i);
    case DType::I16: return at<int16_t>(i);
    case DType::I32: return at<int32_t>(i);
    case DType::I64: return at<int64_t>(i);
    default: fail(type_, " was read as an integer");
  }
}

std::vector<double> Array::reals() const {
  std::vector<double> values(size());
  for (int64_t i = 0; i < std::ssize(values); ++i)
    values[i] = is_float(dtype()) ? real(i) : static_cast<double>(integer(i));
  return values;
}

void Array::set(int64_t i, double value) {
  switch (dtype()) {
    case DType::Bool: at<uint8_t>(i) = value != 0; break;
    case DType::U8:
    case DType::I64: set(i, truncate<int64_t>(value)); break;
    case DType::I8:
    case DType::I16:
    case DType::I32: set(i, truncate<int32_t>(value)); break;
    case DType::F16: at<uint16_t>(i) = to_f16(static_cast<float>(value)); break;
    case DType::BF16: at<uint16_t>(i) = to_bf16(static_cast<float>(value)); break;
    case DType::F32: at<float>(i) = static_cast<float>(value); break;
    case DType::F64: at<double>(i) = value; break;
  }
}

void Array::set(int64_t i, int64_t value) {
  switch (dtype()) {
    case DType::Bool: at<uint8_t>(i) = value != 0; break;
    case DType::U8: at<uint8_t>(i) = static_cast<uint8_t>(value); break;
    case DType::I8: at<int8_t>(i) = static_cast<int8_t>(value); break;
    case DType::I16: at<int16_t>(i) = static_cast<int16_t>(value); break;
    case DType::I32: at<int32_t>(i) = static_cast<int32_t>(value); break;
    case DType::I64: at<int64_t>(i) = value; break;
    case DType::F16:
    case DType::BF16:
    case DType::F32: set(i, double{static_cast<float>(value)}); break;
    case DType::F64: at<double>(i) = static_cast<double>(value); break;
  }
}

void Array::copy(int64_t i, const Array& source, int64_t from) {
  copy_element(&data_[i * width_], &source.data_[from * width_], width_);
}

Strides broadcasting_strides(const Shape& shape) {
  Strides strides = contiguous_strides(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) strides[axis] = 0;
  }
  return strides;
}

}  // namespace glow::interpreter
