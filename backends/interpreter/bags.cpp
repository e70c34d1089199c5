#include <algorithm>

#include "backends/interpreter/nodes.h"
#include "torch_glow/ir/numbers.h"

namespace glow::interpreter {
namespace {

// The scale or the bias whose bytes start at an element of the table.
double number_at(const op::BagSum& sum, const Array& table, int64_t first) {
  Array bytes({DType::U8, {sum.number_bytes()}});
  for (int64_t i = 0; i < bytes.size(); ++i) bytes.copy(i, table, first + i);
  const double exact = bytes.as({sum.narrow ? DType::F16 : DType::F32, {}}).real(0);
  if (sum.narrow || !sum.rounds) return exact;

  Array half({DType::F16, {}});
  half.set(0, sum.clips ? std::clamp(exact, -kGreatestF16, kGreatestF16) : exact);
  return half.real(0);
}

}  // namespace

Array evaluate(const op::BagSum& sum, const TensorType& type, const Operands& in) {
  const Array &table = in[0], &places = in[1], &starts = in[2];
  const int64_t row_bytes = table.shape()[1], width = type.shape[1];
  const auto start_of = [&](int64_t bag) {
    return bag == starts.size() ? places.size()
                                : std::clamp<int64_t>(starts.integer(bag), 0, places.size());
  };
  Array out(type);
  for (int64_t bag = 0; bag < starts.size(); ++bag) {
    std::vector<double> totals(width);
    for (int64_t i = start_of(bag); i < start_of(bag + 1); ++i) {
      const int64_t row =
          std::clamp<int64_t>(places.integer(i), 0, table.shape()[0] - 1) * row_bytes;
      const double weight = in.size() > 3 ? in[3].real(i) : 1;
      if (is_float(table.dtype())) {
        for (int64_t j = 0; j < width; ++j) totals[j] += weight * table.real(row + j);
        continue;
      }
      const int64_t tail = row + sum.code_bytes(row_bytes);
      const double scale = number_at(sum, table, tail);
      const double bias = number_at(sum, table, tail + sum.number_bytes());
      for (int64_t j = 0; j < width; ++j) {
        const int64_t code =
            sum.narrow ? table.integer(row + j / 2) >> (j % 2 * 4) & 15 : table.integer(row + j);
        totals[j] += weight * (static_cast<double>(code) * scale + bias);
      }
    }
    for (int64_t j = 0; j < width; ++j) out.set(bag * width + j, totals[j]);
  }
  return out;
}

}  // namespace glow::interpreter
