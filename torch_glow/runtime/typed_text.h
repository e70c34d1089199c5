// Reading what people type: settings, options and environment variables.
#pragma once

#include <algorithm>
#include <charconv>
#include <optional>
#include <string>
#include <string_view>

#include "torch_glow/ir/error.h"

namespace glow {

// std::invalid_argument is Python's ValueError.
template <typename... Parts>
[[noreturn]] void reject(const Parts&... complaint) {
  throw std::invalid_argument(text(complaint...));
}

template <typename... Parts>
void reject_unless(bool is_good, const Parts&... complaint) {
  if (!is_good) reject(complaint...);
}

inline std::string_view trimmed(std::string_view words) {
  constexpr std::string_view kBlanks = " \t\r\n";
  words.remove_prefix(std::min(words.size(), words.find_first_not_of(kBlanks)));
  return words.substr(0, words.find_last_not_of(kBlanks) + 1);
}

// Only ASCII's letters change, whatever the locale is.
inline std::string lower_case(std::string_view words) {
  std::string lower(words);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return lower;
}

// Nothing unless all of `digits` spell one number that fits.
template <typename Number>
std::optional<Number> parse_number(std::string_view digits) {
  Number number{};
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number);
  return error == std::errc() && end == digits.end() ? std::optional(number) : std::nullopt;
}

}  // namespace glow
