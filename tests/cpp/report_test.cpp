#include "torch_glow/report/report.h"

#include <gtest/gtest.h>

#include "torch_glow/report/outline.h"
#include "torch_glow/report/wording.h"

namespace glow {
namespace {

// Each name is a kernel's module. Those that differ only in their numbers are alike.
Report report_of(const std::vector<std::string>& modules) {
  Report report;
  CompiledGroup& group = report.groups.emplace_back(CompiledGroup{"CPU"});
  for (const std::string& module : modules) group.kernels.push_back({.module = module});
  return report;
}

TEST(Report, OnlyWhatCanBeShownIsLeftAsItIs) {
  EXPECT_EQ(printable("a\\ \xc3\xa9 \xf0\x9f\x98\x80"), "a\\ \xc3\xa9 \xf0\x9f\x98\x80");
  EXPECT_EQ(printable(std::string("\0\n\x7f", 3)), "\\x00\\x0a\\x7f");
  // A control character, an overlong form, a surrogate, a stray byte and a character cut short.
  EXPECT_EQ(printable("\xc2\x9b|\xc0\xaf|\xed\xa0\x80|\xff|\xe2\x82"),
            R"(\xc2\x9b|\xc0\xaf|\xed\xa0\x80|\xff|\xe2\x82)");
}

TEST(Report, NamesMergeIntoRanges) {
  const std::vector<std::string> names{"9.conv2.3", "10.conv2.1", "2.conv2.1"};
  EXPECT_EQ(merged(names), "{2-10}.conv2.{1-3}");
  EXPECT_EQ(merged(std::vector<std::string>(2)), "");
}

TEST(Report, NumbersHaveThreeDigits) {
  EXPECT_EQ(scaled(999, "B"), "999 B");
  EXPECT_EQ(scaled(999'600, "B"), "1.00 MB");
  EXPECT_EQ(duration(0.012345), "12.3 ms");
}

TEST(Report, TurnsStartBetweenLayers) {
  const Outline outline(report_of({"l0.a", "mask", "l0.b", "l1.a", "l1.b", "l2.a", "l2.b", "end"}));
  const Outline::Section& section = outline.sections.at(0);
  ASSERT_EQ(section.stretches.size(), 5);
  EXPECT_EQ(section.stretches[3].repeats, 2);
  EXPECT_EQ(section.kernels[section.stretches[3].first].module, "l{1-2}.a");
}

TEST(Report, JsonComesBackWholeOrIsRefused) {
  const std::string json = to_json(report_of({"\"a\"\n", "b\xff"}));
  const Report read = report_from_json(json);
  EXPECT_EQ(read.groups.at(0).kernels.at(0).module, "\"a\"\n");
  EXPECT_EQ(read.groups.at(0).kernels.at(1).module, "b\xef\xbf\xbd");
  EXPECT_THROW(report_from_json(json.substr(0, json.size() / 2)), std::invalid_argument);
  EXPECT_THROW(report_from_json("{}"), std::invalid_argument);
}

}  // namespace
}  // namespace glow
