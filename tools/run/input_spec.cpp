#include "tools/run/input_spec.h"

#include <algorithm>
#include <cmath>

#include "torch_glow/runtime/typed_text.h"

namespace glow::run {
namespace {

using Pieces = std::vector<std::string_view>;

Pieces split(std::string_view text, std::initializer_list<std::string_view> separators) {
  Pieces pieces;
  while (true) {
    const std::string_view next =
        std::ranges::min(separators, {}, [&](std::string_view mark) { return text.find(mark); });
    const size_t end = text.find(next);
    pieces.push_back(trimmed(text.substr(0, end)));
    if (end == std::string_view::npos) return pieces;
    text.remove_prefix(end + next.size());
  }
}

std::vector<int64_t> parse_sizes(std::string_view text) {
  reject_unless(!text.empty(), "it has no sizes");
  if ((text.starts_with('[') && text.ends_with(']')) ||
      (text.starts_with('(') && text.ends_with(')'))) {
    text = trimmed(text.substr(1, text.size() - 2));
    if (text.empty()) return {};
    if (text.ends_with(',')) text.remove_suffix(1);
  }
  // In 1,000x3 the comma may well separate thousands.
  const Pieces listed = split(text, {","}), multiplied = split(text, {"x", "X", "×", "*"});
  reject_unless(listed.size() == 1 || multiplied.size() == 1,
                "its sizes have two kinds of separator");
  std::vector<int64_t> sizes;
  int64_t product = 1;
  for (const std::string_view piece : listed.size() > 1 ? listed : multiplied) {
    const std::optional<int64_t> size = parse_number<int64_t>(piece);
    reject_unless(size && *size >= 0 && (piece.size() == 1 || piece[0] != '0'), '\'', piece,
                  "' is not a size");
    reject_unless(!__builtin_mul_overflow(product, std::max<int64_t>(*size, 1), &product),
                  "it has too many elements");
    sizes.push_back(*size);
  }
  return sizes;
}

InputSpec::Range parse_range(std::string_view text) {
  const Pieces ends = split(text, {".."});
  const auto low = parse_number<double>(ends.front()), high = parse_number<double>(ends.back());
  reject_unless(ends.size() == 2 && text.find("...") == std::string_view::npos && low && high &&
                    std::isfinite(*high - *low) && *low <= *high,
                '\'', text, "' is not a range such as 0..9");
  return {*low, *high};
}

std::string parse_dtype(std::string_view text) {
  if (text.starts_with("torch.")) text.remove_prefix(6);
  return lower_case(text);
}

InputSpec parse(std::string_view typed) {
  InputSpec spec;
  const Pieces sides = split(typed, {"="});
  reject_unless(sides.size() == 1 || (sides.size() == 2 && !sides[0].empty()),
                "its '=' is out of place");
  if (sides.size() == 2) spec.name = sides[0];
  Pieces fields = split(sides.back(), {":"});
  spec.sizes = parse_sizes(fields.front());
  if (fields.size() > 1 && fields.back().find("..") != std::string_view::npos) {
    spec.range = parse_range(fields.back());
    fields.pop_back();
  }
  reject_unless(fields.size() <= 2, "only a dtype and then a range may follow the sizes");
  if (fields.size() == 2) spec.dtype = parse_dtype(fields[1]);
  return spec;
}

}  // namespace

InputSpec parse_input_spec(std::string_view typed) {
  try {
    return parse(typed);
  } catch (const std::invalid_argument& complaint) {
    reject("Bad shape '", typed, "': ", complaint.what(),
           ". Examples: 1x3x224x224, ids=1x128:int64:0..999");
  }
}

}  // namespace glow::run
