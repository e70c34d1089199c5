// Pointwise primitives, folds and sorting.
#include <algorithm>
#include <cmath>
#include <type_traits>

#include "backends/interpreter/nodes.h"
#include "backends/interpreter/primitives.h"

namespace glow::interpreter {
namespace {

// Calls `body` with the function that reads elements of `dtype` as doubles or as integers.
template <typename Body>
void with_reader(DType dtype, Body body) {
  if (is_float(dtype)) {
    body([](const Array& array, int64_t i) { return array.real(i); });
  } else {
    body([](const Array& array, int64_t i) { return array.integer(i); });
  }
}

// Calls visit(first, stride) for each line of `shape` along `axis`.
template <typename Visit>
void for_each_line(Shape shape, int64_t axis, Visit visit) {
  const Strides strides = contiguous_strides(shape);
  shape[axis] = 1;
  walk(shape, strides, 0, [&](int64_t, int64_t first) { visit(first, strides[axis]); });
}

template <typename Number>
Number start_of(ScalarOp combine, DType dtype) {
  return std::bit_cast<Number>(identity(combine, dtype).bits);
}

// A fold whose float sums carry their rounding error along (Neumaier's method).
template <typename Number>
struct Total {
  Number value = 0, lost = 0;

  void fold(ScalarOp combine, Number x) {
    const Number next = primitive(combine, value, x);
    if constexpr (std::is_floating_point_v<Number>) {
      if (combine == ScalarOp::Add && std::isfinite(next)) {
        lost += std::fabs(value) >= std::fabs(x) ? (value - next) + x : (x - next) + value;
      }
    }
    value = next;
  }
  Number result() const { return lost == 0 ? value : value + lost; }
};

}  // namespace

Array evaluate(const op::Map& map, const TensorType& type, const Operands& in) {
  if (map.op == ScalarOp::Bitcast) return in[0].as(type);
  Array out(type);
  const int64_t count = out.size();
  if (map.op == ScalarOp::Select) {
    for (int64_t i = 0; i < count; ++i) out.copy(i, in[in[0].integer(i) != 0 ? 1 : 2], i);
    return out;
  }
  // The logical Not is a comparison with the missing second operand, which is 0.
  const ScalarOp op = map.op == ScalarOp::Not && type.dtype == DType::Bool ? ScalarOp::Eq : map.op;
  with_reader(in[0].dtype(), [&](auto read) {
    for (int64_t i = 0; i < count; ++i) {
      const auto operand = [&](size_t k) { return k < in.size() ? read(in[k], i) : 0; };
      out.set(i, primitive(op, operand(0), operand(1), operand(2)));
    }
  });
  return out;
}

Array evaluate(const op::Reduce& reduce, const TensorType& type, const Operands& in) {
  Array out(type);
  with_reader(type.dtype, [&](auto read) {
    using Number = decltype(read(out, 0));
    std::vector<Total<Number>> totals(out.size(), {start_of<Number>(reduce.combine, type.dtype)});
    walk(in[0].shape(), broadcasting_strides(type.shape), 0,
         [&](int64_t i, int64_t place) { totals[place].fold(reduce.combine, read(in[0], i)); });
    for (int64_t i = 0; i < std::ssize(totals); ++i) out.set(i, totals[i].result());
  });
  return out;
}

Array evaluate(const op::Scan& scan, const TensorType& type, const Operands& in) {
  const DType dtype = compute_type(scan.positions ? in[0].dtype() : type.dtype);
  const Array elements = evaluate(op::Map{ScalarOp::Cast, dtype}, {dtype, type.shape}, in);
  Array out(type);
  with_reader(dtype, [&](auto read) {
    for_each_line(type.shape, scan.axis, [&](int64_t first, int64_t stride) {
      auto total = start_of<decltype(read(out, 0))>(scan.combine, dtype);
      for (int64_t k = 0, last = 0; k < type.shape[scan.axis]; ++k) {
        const int64_t at = first + k * stride;
        const auto element = read(elements, at);
        total = primitive(scan.combine, total, element);
        if (element == total || std::isnan(element)) last = k;
        scan.positions ? out.set(at, last) : out.set(at, total);
      }
    });
  });
  return out;
}

Array evaluate(const op::ArgSort& sort, const TensorType& type, const Operands& in) {
  Array out(type);
  if (out.size() == 0) return out;
  const int64_t length = in[0].shape()[sort.axis];
  with_reader(in[0].dtype(), [&](auto read) {
    for_each_line(in[0].shape(), sort.axis, [&](int64_t first, int64_t stride) {
      std::vector<int64_t> order = all_axes(length);
      std::ranges::stable_sort(order, [&](int64_t i, int64_t j) {
        if (sort.descending) std::swap(i, j);
        const auto a = read(in[0], first + i * stride), b = read(in[0], first + j * stride);
        return a < b || (std::isnan(b) && !std::isnan(a));
      });
      const int64_t place = first / (length * stride) * sort.count * stride + first % stride;
      for (int64_t k = 0; k < sort.count; ++k) out.set(place + k * stride, order[k]);
    });
  });
  return out;
}

}  // namespace glow::interpreter
