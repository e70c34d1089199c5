// What --shape takes: [NAME=]SIZES[:DTYPE][:LOW..HIGH], as in "ids=1x128:int64:0..30521".
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace glow::run {

struct InputSpec {
  struct Range {
    double low, high;
  };

  std::string name;  // Empty for a positional argument.
  std::vector<int64_t> sizes;
  std::string dtype = "float32";  // In lower case. PyTorch knows which names exist.
  std::optional<Range> range;
};

// Sizes may be spelt 1x3x8, 1,3,8, [1, 3, 8] or (8,), and [] is a tensor without dimensions. Their
// product fits in 63 bits. Throws std::invalid_argument, which says what is wrong.
InputSpec parse_input_spec(std::string_view typed);

}  // namespace glow::run
