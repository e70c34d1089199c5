#pragma once

#include <bit>
#include <cstdint>
#include <iosfwd>
#include <string_view>
#include <variant>
#include <vector>

namespace glow {

// Bool takes one byte, 0 or 1. F16 and BF16 are storage types: they are moved, cast and given to
// contractions, and all arithmetic on them is done in F32.
enum class DType : uint8_t { Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64 };

std::string_view name(DType dtype);
int64_t size_of(DType dtype);
constexpr bool is_float(DType dtype) { return dtype >= DType::F16; }
constexpr bool is_half(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16; }
constexpr bool is_integer(DType dtype) { return dtype >= DType::U8 && dtype <= DType::I64; }
constexpr bool is_signed(DType dtype) { return dtype >= DType::I8; }
constexpr DType compute_type(DType dtype) { return is_half(dtype) ? DType::F32 : dtype; }

// The type in which a contraction multiplies its I8 or float weights with floats.
constexpr DType widened_type(DType dtype) { return dtype == DType::F64 ? dtype : DType::F32; }

using Shape = std::vector<int64_t>;
using Strides = std::vector<int64_t>;  // In elements.
using Axes = std::vector<int64_t>;

int64_t numel(const Shape& shape);
// 0, 1, ..., rank - 1.
Axes all_axes(int64_t rank);
// Strides without gaps, `order` listing the axes from outermost to innermost.
Strides dense_strides(const Shape& shape, const Axes& order);
Strides contiguous_strides(const Shape& shape);
// The axes from outermost to innermost; equal strides keep their order.
Axes order_of(const Strides& strides);

struct TensorType {
  DType dtype = DType::F32;
  Shape shape;

  int64_t rank() const { return std::ssize(shape); }
  int64_t bytes() const { return numel(shape) * size_of(dtype); }
  bool operator==(const TensorType&) const = default;
};

using Scalar = std::variant<bool, int64_t, double>;

// One element, comparable even when it is a NaN: an integer's value, or the bits of a double.
struct Literal {
  int64_t bits = 0;

  // Converts as a C cast does: rounds to F32 and wraps to a narrow integer.
  static Literal of(Scalar value, DType dtype);
  double as_double() const { return std::bit_cast<double>(bits); }
  bool operator==(const Literal&) const = default;
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

std::ostream& operator<<(std::ostream& out, DType dtype);
std::ostream& operator<<(std::ostream& out, const TensorType& type);

// Streams a list of integers as [1, 2, 3].
struct Listed {
  const std::vector<int64_t>& values;
};
std::ostream& operator<<(std::ostream& out, Listed list);

// Builds a visitor for std::visit from lambdas.
template <typename... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <typename... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

}  // namespace glow
