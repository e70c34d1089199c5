#include "torch_glow/ir/types.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <ostream>
#include <ranges>

namespace glow {
namespace {

struct DTypeInfo {
  std::string_view name;
  int64_t size;
};

constexpr std::array<DTypeInfo, 10> kDTypes{{{"bool", 1},
                                             {"u8", 1},
                                             {"i8", 1},
                                             {"i16", 2},
                                             {"i32", 4},
                                             {"i64", 8},
                                             {"f16", 2},
                                             {"bf16", 2},
                                             {"f32", 4},
                                             {"f64", 8}}};

template <typename T>
T convert(Scalar value) {
  return std::visit([](auto held) { return static_cast<T>(held); }, value);
}

}  // namespace

std::string_view name(DType dtype) { return kDTypes[static_cast<size_t>(dtype)].name; }
int64_t size_of(DType dtype) { return kDTypes[static_cast<size_t>(dtype)].size; }

int64_t numel(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

Axes all_axes(int64_t rank) {
  Axes axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Strides dense_strides(const Shape& shape, const Axes& order) {
  Strides strides(shape.size());
  int64_t stride = 1;
  for (int64_t axis : order | std::views::reverse) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

Strides contiguous_strides(const Shape& shape) {
  return dense_strides(shape, all_axes(std::ssize(shape)));
}

Axes order_of(const Strides& strides) {
  Axes order = all_axes(std::ssize(strides));
  std::ranges::sort(order, {}, [&](int64_t axis) { return std::pair(-strides[axis], axis); });
  return order;
}

Literal Literal::of(Scalar value, DType dtype) {
  switch (dtype) {
    case DType::Bool: return {convert<bool>(value)};
    case DType::U8: return {static_cast<uint8_t>(convert<int64_t>(value))};
    case DType::I8: return {static_cast<int8_t>(convert<int64_t>(value))};
    case DType::I16: return {static_cast<int16_t>(convert<int64_t>(value))};
    case DType::I32: return {static_cast<int32_t>(convert<int64_t>(value))};
    case DType::I64: return {convert<int64_t>(value)};
    case DType::F64: return {std::bit_cast<int64_t>(convert<double>(value))};
    default: return {std::bit_cast<int64_t>(static_cast<double>(convert<float>(value)))};
  }
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << name(dtype); }

std::ostream& operator<<(std::ostream& out, const TensorType& type) {
  return out << type.dtype << Listed{type.shape};
}

std::ostream& operator<<(std::ostream& out, Listed list) {
  out << '[';
  for (size_t i = 0; i < list.values.size(); ++i) out << (i > 0 ? ", " : "") << list.values[i];
  return out << ']';
}

}  // namespace glow
