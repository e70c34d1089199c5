// Lets bodies that differ only in sizes, strides and constants share machine code.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "torch_glow/kernels/body.h"

namespace glow {

// In a generalised body, a number may stand for a run-time parameter. Such numbers are larger than
// any real extent, and as doubles they are NaNs.
std::optional<int64_t> parameter_of(int64_t number);

// Bytes that hold everything that tells two bodies apart, much sooner than their text.
std::string key_of(const Body& body);

struct GeneralBody {
  Body body;
  std::vector<int64_t> parameters;
};

// Makes parameters of all extents, strides and offsets, but for strides of 1.
GeneralBody generalize_sizes(const Body& body);

// Remembers the kernels of one group's plans. A number that has been seen to differ between the
// same kernel of two plans is a parameter from then on. Where that or a new form would
// take new code as late as the third plan, most of the kernel's sizes become parameters at once.
class NumberHistory {
 public:
  void start_plan();
  // With `all_sizes`, whatever `generalize_sizes` makes a parameter is one at once.
  GeneralBody generalize(const Body& body, bool all_sizes);
  // Which numbers of the plan's next kernel of this form are parameters. Once shapes keep
  // changing, the `likely` ones become so together with any other.
  std::vector<bool> varying(const std::string& form, const std::vector<int64_t>& numbers,
                            const std::vector<bool>& likely);

 private:
  struct Record {
    std::vector<int64_t> first;
    std::vector<bool> varies;
  };
  int64_t plans_ = 0;
  std::unordered_map<std::string, std::vector<Record>> records_;
  std::unordered_map<std::string, size_t> occurrences_;
};

}  // namespace glow
