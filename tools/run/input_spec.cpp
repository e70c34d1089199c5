#include "tools/run/input_spec.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <stdexcept>

namespace glow::run {
namespace {

using Pieces = std::vector<std::string_view>;

std::string_view trimmed(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\r\n") + 1 - first);
}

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

void expect(bool is_right, const std::string& complaint) {
  if (!is_right) throw std::invalid_argument(complaint);
}

template <typename Number>
std::optional<Number> number(std::string_view text) {
  Number value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end() ? std::optional(value) : std::nullopt;
}

std::vector<int64_t> parse_sizes(std::string_view text) {
  expect(!text.empty(), "it has no sizes");
  if ((text.starts_with('[') && text.ends_with(']')) ||
      (text.starts_with('(') && text.ends_with(')'))) {
    text = trimmed(text.substr(1, text.size() - 2));
    if (text.empty()) return {};
    if (text.ends_with(',')) text.remove_suffix(1);
  }
  // In 1,000x3 the comma may well separate thousands.
  const Pieces listed = split(text, {","}), multiplied = split(text, {"x", "X", "×", "*"});
  expect(listed.size() == 1 || multiplied.size() == 1, "its sizes have two kinds of separator");
  std::vector<int64_t> sizes;
  int64_t product = 1;
  for (const std::string_view piece : listed.size() > 1 ? listed : multiplied) {
    const std::optional<int64_t> size = number<int64_t>(piece);
    expect(size && *size >= 0 && (piece.size() == 1 || piece[0] != '0'),
           "'" + std::string(piece) + "' is not a size");
    expect(!__builtin_mul_overflow(product, std::max<int64_t>(*size, 1), &product),
           "it has too many elements");
    sizes.push_back(*size);
  }
  return sizes;
}

InputSpec::Range parse_range(std::string_view text) {
  const Pieces ends = split(text, {".."});
  const auto low = number<double>(ends.front()), high = number<double>(ends.back());
  expect(ends.size() == 2 && text.find("...") == std::string_view::npos && low && high &&
             std::isfinite(*high - *low) && *low <= *high,
         "'" + std::string(text) + "' is not a range such as 0..9");
  return {*low, *high};
}

std::string parse_dtype(std::string_view text) {
  if (text.starts_with("torch.")) text.remove_prefix(6);
  std::string name(text);
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  return name;
}

InputSpec parse(std::string_view typed) {
  InputSpec spec;
  const Pieces sides = split(typed, {"="});
  expect(sides.size() == 1 || (sides.size() == 2 && !sides[0].empty()), "its '=' is out of place");
  if (sides.size() == 2) spec.name = sides[0];
  Pieces fields = split(sides.back(), {":"});
  spec.sizes = parse_sizes(fields.front());
  if (fields.size() > 1 && fields.back().find("..") != std::string_view::npos) {
    spec.range = parse_range(fields.back());
    fields.pop_back();
  }
  expect(fields.size() <= 2, "only a dtype and then a range may follow the sizes");
  if (fields.size() == 2) spec.dtype = parse_dtype(fields[1]);
  return spec;
}

}  // namespace

InputSpec parse_input_spec(std::string_view typed) {
  try {
    return parse(typed);
  } catch (const std::invalid_argument& complaint) {
    throw std::invalid_argument("Bad shape '" + std::string(typed) + "': " + complaint.what() +
                                ". Examples: 1x3x224x224, ids=1x128:int64:0..999");
  }
}

}  // namespace glow::run
