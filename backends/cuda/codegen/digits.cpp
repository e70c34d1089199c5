#include "backends/cuda/codegen/digits.h"

#include <ranges>

namespace glow::cuda {

std::vector<Digit> digits_of(const std::vector<Loop>& loops, Lanes lanes) {
  std::vector<Digit> digits;
  for (const Loop& loop : loops | std::views::reverse) {
    const int64_t step = loop.variable == lanes.variable ? lanes.width : 1;
    digits.push_back({loop.variable, loop.extent / step, step});
  }
  return digits;
}

int64_t count_of(const std::vector<Digit>& digits) {
  int64_t count = 1;
  for (const Digit& digit : digits) count *= digit.count;
  return count;
}

void declare_variables(Source& source, const std::vector<Digit>& digits, std::string position) {
  std::map<InstrId, std::string> sums;
  for (const Digit& digit : digits) {
    std::string value = position;
    if (&digit != &digits.back()) {
      const std::string count = source.size(digit.count);
      const std::string rest = text("above_", count);
      source.line("const U ", rest, " = ", position, " / (U)", count, ';');
      value = text('(', position, " - ", rest, " * (U)", count, ')');
      position = rest;
    }
    std::string& sum = sums[digit.variable];
    sum += text(sum.empty() ? "" : " + ", value, " * ", digit.step);
  }
  for (const auto& [variable, sum] : sums)
    source.line("const I ", BodyWriter::name(variable), " = ", sum, ';');
}

}  // namespace glow::cuda
