// How reports spell names and numbers.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "torch_glow/report/report.h"

namespace glow {

// Valid UTF-8 on one line. Control characters and stray bytes are spelt out, as in \x1b.
std::string printable(std::string_view name);
// A name may come from a damaged file. No real one is longer than this.
inline constexpr size_t kLongestName = 120;
// The start of a name that a user gave, `printable` and in quotes.
std::string shown_name(std::string_view name);

// "3 kernels".
std::string counted(int64_t count, std::string_view noun);
// With three digits or all the whole ones, and no exponent.
std::string rounded(double number);
// "1.25 GFLOP".
std::string scaled(double number, std::string_view unit);
std::string duration(double seconds);
std::string percentage(double share);

// "aten::linear in head.fc (model.py:12)".
std::string name_of(const Operator& node);
// Its operators without their namespaces, each once: "conv2d + batch_norm + relu".
std::string operators_of(const ReportedKernel& kernel);
// Its module, or else its file's name and line.
std::string place_of(const ReportedKernel& kernel);
// Those two in one `printable` phrase.
std::string purpose_of(const ReportedKernel& kernel);
// That with its method and its result.
std::string label_of(const ReportedKernel& kernel);

// Equal for kernels that do the same work in modules whose paths differ at most in their numbers.
std::string likeness_of(const ReportedKernel& kernel);
// One name for several that differ at most in their numbers: "layer3.{1-5}.conv1".
std::string merged(std::span<const std::string> names);
// A name with each of its numbers replaced by one mark.
std::string without_numbers(std::string_view name);

}  // namespace glow
