#include "torch_glow/report/wording.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>

#include "torch_glow/ir/error.h"

namespace glow {
namespace {

constexpr std::string_view kDigits = "0123456789";
// With more, a kernel's line would not fit a terminal.
constexpr size_t kMostOperatorsWidth = 48;

// The bytes of the character that `rest` starts with, or 0 if it is invalid or is not for showing.
size_t printable_length(std::string_view rest) {
  const auto lead = static_cast<uint8_t>(rest[0]);
  if (lead < 0x80) return lead >= ' ' && lead != 0x7f ? 1 : 0;
  const size_t length = std::countl_one(lead);
  if (length < 2 || length > std::min<size_t>(4, rest.size())) return 0;
  uint32_t code = lead & (0x7fU >> length);
  for (const char next : rest.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3f);
  }
  constexpr std::array<uint32_t, 3> kLeast{0xa0, 0x800, 0x10000};
  const bool is_reserved = (code >= 0xd800 && code < 0xe000) || code == 0xfffe || code == 0xffff;
  return code >= kLeast[length - 2] && code <= 0x10ffff && !is_reserved ? length : 0;
}

// Text and numbers in turn, starting and ending with text.
std::vector<std::string_view> split_at_numbers(std::string_view name) {
  std::vector<std::string_view> parts;
  while (parts.size() % 2 == 0 || !name.empty()) {
    const size_t end =
        parts.size() % 2 == 0 ? name.find_first_of(kDigits) : name.find_first_not_of(kDigits);
    name.remove_prefix(parts.emplace_back(name.substr(0, end)).size());
  }
  return parts;
}

std::string_view short_kind(std::string_view kind) {
  if (kind.starts_with("aten::")) kind.remove_prefix(6);
  const size_t first = kind.find_first_not_of('_');
  return first == kind.npos ? kind : kind.substr(first, kind.find_last_not_of('_') + 1 - first);
}

}  // namespace

std::string printable(std::string_view name) {
  std::string shown;
  while (!name.empty()) {
    const size_t length = printable_length(name);
    shown += length > 0 ? std::string(name.substr(0, length))
                        : text("\\x", std::hex, std::setw(2), std::setfill('0'), name[0] & 0xff);
    name.remove_prefix(std::max<size_t>(length, 1));
  }
  return shown;
}

std::string shown_name(std::string_view name) {
  return text('\'', printable(name.substr(0, kLongestName)), '\'');
}

std::string counted(int64_t count, std::string_view noun) {
  return text(count, ' ', noun, count == 1 ? "" : "s");
}

std::string rounded(double number) {
  if (number == 0) return "0";
  return text(std::fixed, std::setprecision(number < 9.995 ? 2 : number < 99.95 ? 1 : 0), number);
}

std::string scaled(double number, std::string_view unit) {
  if (number < 1000) return text(std::llround(number), ' ', unit);
  std::string_view prefixes = "kMGTP";
  number /= 1000;
  while (number >= 999.5 && prefixes.size() > 1) {
    number /= 1000;
    prefixes.remove_prefix(1);
  }
  return text(rounded(number), ' ', prefixes[0], unit);
}

std::string duration(double seconds) {
  if (seconds >= 1) return rounded(seconds) + " s";
  return seconds >= 1e-3 ? rounded(seconds * 1e3) + " ms" : rounded(seconds * 1e6) + " us";
}

std::string percentage(double share) {
  return text(std::fixed, std::setprecision(1), share * 100, '%');
}

std::string name_of(const Operator& node) {
  return printable(text(node.kind, node.module.empty() ? "" : " in " + node.module,
                        node.source.empty() ? "" : " (" + node.source + ")"));
}

std::string operators_of(const ReportedKernel& kernel) {
  std::vector<std::string_view> kinds;
  for (const std::string& kind : kernel.operators) {
    if (std::ranges::count(kinds, short_kind(kind)) == 0) kinds.push_back(short_kind(kind));
  }
  if (kinds.empty()) return kernel.method;
  // The one that does most of the work is nearly always the first or the last.
  std::string words(kinds[0]);
  size_t width = 0;
  for (const std::string_view kind : kinds) width += kind.size() + 3;
  if (width > kMostOperatorsWidth && kinds.size() > 3)
    return text(words, " + ", kinds.size() - 2, " more + ", kinds.back());
  for (const std::string_view kind : std::span(kinds).subspan(1)) words += text(" + ", kind);
  return words;
}

std::string place_of(const ReportedKernel& kernel) {
  return kernel.module.empty() ? kernel.source.substr(kernel.source.rfind('/') + 1) : kernel.module;
}

std::string purpose_of(const ReportedKernel& kernel) {
  const std::string place = place_of(kernel);
  return printable(operators_of(kernel) + (place.empty() ? "" : " in " + place));
}

std::string label_of(const ReportedKernel& kernel) {
  return text(purpose_of(kernel), " (", kernel.method, " -> ", kernel.result, ')');
}

std::string likeness_of(const ReportedKernel& kernel) {
  return text(kernel.name, '\n', operators_of(kernel), '\n',
              kernel.module.empty() ? kernel.source : without_numbers(kernel.module));
}

std::string without_numbers(std::string_view name) {
  std::string pattern;
  for (size_t i = 0; const std::string_view part : split_at_numbers(name))
    pattern += i++ % 2 == 0 ? part : "0";
  return pattern;
}

std::string merged(std::span<const std::string> names) {
  std::vector<std::string_view> least = split_at_numbers(names[0]), most = least;
  const auto by_value = [](std::string_view a, std::string_view b) {
    return std::pair(a.size(), a) < std::pair(b.size(), b);
  };
  for (const std::string& name : names) {
    const std::vector<std::string_view> parts = split_at_numbers(name);
    for (size_t i = 1; i < std::min(parts.size(), least.size()); i += 2) {
      least[i] = std::min(least[i], parts[i], by_value);
      most[i] = std::max(most[i], parts[i], by_value);
    }
  }
  std::string name;
  for (size_t i = 0; i < least.size(); ++i)
    name += least[i] == most[i] ? std::string(least[i]) : text('{', least[i], '-', most[i], '}');
  return name;
}

}  // namespace glow
