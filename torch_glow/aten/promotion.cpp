#include "torch_glow/aten/promotion.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "torch_glow/aten/known.h"
#include "torch_glow/ir/error.h"
#include "torch_glow/ir/numbers.h"

namespace glow::aten {
namespace {

// In the order of DType.
constexpr std::array<int64_t, 10> kCodes{11, 0, 1, 2, 3, 4, 5, 15, 6, 7};

int category(DType dtype) { return is_float(dtype) ? 2 : is_integer(dtype) ? 1 : 0; }

}  // namespace

DType dtype_from_code(int64_t code) {
  const auto* found = std::ranges::find(kCodes, code);
  decline_unless(found != kCodes.end(), "ScalarType ", code, " is not supported");
  return static_cast<DType>(found - kCodes.begin());
}

int64_t code_of(DType dtype) { return kCodes[static_cast<size_t>(dtype)]; }

DType dtype_of(Scalar value) {
  return std::array{DType::Bool, DType::I64, DType::F64}[value.index()];
}

DType promote(DType a, DType b) {
  const auto [low, high] = std::minmax(a, b);
  if (low == DType::U8 && high == DType::I8) return DType::I16;
  return low == DType::F16 && high == DType::BF16 ? DType::F32 : high;
}

DType result_type(const std::vector<Ref>& operands, DType default_dtype) {
  std::array<DType, 3> by_rank{DType::Bool, DType::Bool, DType::Bool};
  for (Ref x : operands) {
    DType& held = by_rank[x.wrapped() ? 2 : x.rank() == 0 ? 1 : 0];
    held = promote(held, x.wrapped() && is_float(x.dtype()) ? default_dtype : x.dtype());
  }
  return *std::ranges::max_element(by_rank, {}, category);
}

bool can_cast(DType from, DType to) { return category(from) <= category(to); }

double greatest(DType dtype) {
  switch (dtype) {
    case DType::F16: return kGreatestF16;
    case DType::BF16: return 0x1.fep127;
    case DType::F32: return std::numeric_limits<float>::max();
    case DType::F64: return std::numeric_limits<double>::max();
    default: return static_cast<double>(identity(ScalarOp::Min, dtype).bits);
  }
}

Scalar checked(Scalar value, DType dtype) {
  if (dtype == DType::Bool || dtype == dtype_of(value)) return value;
  const double number = as_double(value), most = greatest(dtype);
  bool fits = false;
  if (is_float(dtype)) {
    fits = !std::isfinite(number) || std::abs(number) <= most;
  } else {
    // A negative integer may wrap to an unsigned one.
    const double least = is_signed(dtype) ? -most - 1 : dtype_of(value) == DType::F64 ? 0 : -most;
    fits = number >= least && number <= most && number < 0x1p63;
  }
  decline_unless(fits, number, " does not fit in ", dtype);
  return value;
}

DType expect_float(DType dtype) {
  decline_unless(is_float(dtype), "expected floating point, but got ", dtype);
  return dtype;
}

DType expect_same_dtype(const std::vector<Ref>& operands) {
  const DType dtype = operands.at(0).dtype();
  for (Ref x : operands) {
    decline_unless(x.dtype() == dtype, "expected one dtype, but got ", dtype, " and ", x.dtype());
  }
  return dtype;
}

}  // namespace glow::aten
